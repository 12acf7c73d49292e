import pytest

from apportion_agent.fingerprint.pressure import Pressure, Sample
from apportion_agent.settings import Thresholds

GIB = 1 << 30


def sample(memory=50, disk=50, load=0):
    return Sample((memory * GIB, 100 * GIB), [(50 * GIB, 100 * GIB), (disk * GIB, 100 * GIB)], load)


@pytest.mark.parametrize(("resource", "free"), [("memory", [2.1, 1.9, 2.1, 2.6]), ("disk", [1.1, 0.9, 1.1, 1.3])])
def test_a_shortage_begins_at_the_threshold_and_ends_well_above_it(resource, free):
    update = Pressure(Thresholds()).update
    before, short, better, well = (update(sample(**{resource: amount})) for amount in free)
    assert (before, better, well) == ((), short, ())
    assert short[0].startswith(f"short of {resource}")


def test_contention_must_last_and_ends_soon_after_the_load_does():
    update = Pressure(Thresholds()).update
    assert not any(update(sample(load=load)) for load in [0] * 15 + [50] * 7 + [0] * 15)
    assert [bool(update(sample(load=6))) for _ in range(8)] == [False] * 7 + [True]
    assert [bool(update(sample(load=load))) for load in (0, 0, 6, 1, 1, 1, 6)] == [True] * 5 + [False] * 2


def test_thresholds_of_zero_switch_it_off():
    update = Pressure(Thresholds(memory=0, disk=0, load=0)).update
    assert not any(update(sample(memory=0, disk=0, load=100)) for _ in range(20))
