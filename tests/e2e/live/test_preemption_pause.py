"""How long preemption pauses between its rounds."""

from apportion_engine import Scheduler
from apportion_ledger import service as ledger
from apportion_preemption import service as preemption
from tests.support.clocks import SkippingClock
from tests.support.registry_rig import running, until


async def test_a_round_that_was_frozen_for_an_hour_is_not_followed_by_hours_of_pause(
    nats_url, database_url, monkeypatch
):
    def frozen_round(_scheduler, now_ms):
        rounds.append(now_ms)
        clock.skip(3600)
        return []

    rounds, clock, timers = [], SkippingClock(), preemption.Timers(tick_s=0.01, max_counted_round_s=0.01)
    monkeypatch.setattr(Scheduler, "preemption_round", frozen_round)
    monkeypatch.setattr(preemption, "warm_up_preemption", lambda: None)
    async with running(ledger.serve, "ledger"), running(preemption.serve, shards=(), clock=clock, timers=timers):
        assert await until(lambda: len(rounds) > 1)
