"""How long preemption rests between its rounds."""

from types import SimpleNamespace

from apportion_ledger import service as ledger
from apportion_preemption import service as preemption
from tests.support.registry_rig import running, until


async def test_a_round_that_was_held_up_for_an_hour_is_not_followed_by_hours_of_rest(
    nats_url, database_url, monkeypatch
):
    def held_up(*_, **__):
        rounds.append(clock.now_s)
        clock.now_s += 3600
        return []

    def monotonic():
        clock.now_s += 1
        return clock.now_s

    rounds, clock = [], SimpleNamespace(now_s=0)
    changed = {"preemption_round": held_up, "time": SimpleNamespace(monotonic=monotonic), "warm_up": lambda _: None}
    for name, value in (changed | {"_LONGEST_COUNTED_S": 0.01, "_TICK_S": 0.01}).items():
        monkeypatch.setattr(preemption, name, value)
    async with running(ledger.serve, "ledger"), running(preemption.serve, shards=()):
        assert await until(lambda: len(rounds) > 1)
