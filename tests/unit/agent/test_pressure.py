import os
import subprocess

import pytest

from apportion_agent.fingerprint import pressure
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_agent.fingerprint.pressure import Pressure, Sample
from apportion_agent.settings import Thresholds
from tests.support.waiting import wait_until

GIB = 1 << 30


def sample(memory=50, disk=50, load=0):
    return Sample((memory * GIB, 100 * GIB), [(50 * GIB, 100 * GIB), (disk * GIB, 100 * GIB)], load)


@pytest.mark.parametrize(("resource", "free"), [("memory", [2.1, 1.9, 2.1, 2.6]), ("disk", [1.1, 0.9, 1.1, 1.3])])
def test_a_shortage_begins_at_the_threshold_and_ends_well_above_it(resource, free):
    judge = Pressure(Thresholds()).judge
    before, short, better, well = (judge(sample(**{resource: amount})) for amount in free)
    assert (before, better, well) == ((), short, ())
    assert short[0].startswith(f"short of {resource}")


def test_contention_must_last_and_ends_soon_after_the_load_does():
    judge = Pressure(Thresholds()).judge
    assert not any(judge(sample(load=load)) for load in [0] * 15 + [50] * 7 + [0] * 15)
    assert [bool(judge(sample(load=6))) for _ in range(8)] == [False] * 7 + [True]
    assert [bool(judge(sample(load=load))) for load in (0, 0, 6, 1, 1, 1, 6)] == [True] * 5 + [False] * 2


def test_thresholds_of_zero_switch_it_off():
    judge = Pressure(Thresholds(memory=0, disk=0, load=0)).judge
    assert not any(judge(sample(memory=0, disk=0, load=100)) for _ in range(20))


def test_busy_processes_count_as_load_unless_they_are_confined_jobs(tmp_path):
    def load(is_confined):
        return pressure.sample(Cgroups(), [tmp_path], is_confined, 0.01).load * os.cpu_count()

    busy = [subprocess.Popen(["nice", "sh", "-c", "while :; do :; done"]) for _ in range(6)]
    try:
        wait_until(lambda: load(lambda pid: pid not in [each.pid for each in busy]) == 6)
        assert load(lambda _: True) == 0
    finally:
        for process in busy:
            process.kill()
            process.wait()
