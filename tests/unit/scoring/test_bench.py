import pytest

from apportion.errors import BadInputError
from apportion_bench.scoring import measure
from apportion_engine.scoring.backends import gpu_problem


@pytest.mark.parametrize(("nodes", "shapes"), [(1, 1), (50, 20)])
def test_every_kind_of_work_is_timed_on_every_path(nodes, shapes):
    timings = measure(nodes, shapes, seed=0)
    paths = ["cpu"] if gpu_problem() else ["cpu", "gpu"]
    works = ["fill", "batch", "one job", "one job of a new shape"]
    assert [(each.path, each.work) for each in timings] == [(path, work) for path in paths for work in works]
    assert all(each.seconds > 0 for each in timings)


@pytest.mark.parametrize(("nodes", "shapes"), [(0, 1), (1, 0), (1, 5000)])
def test_sizes_out_of_range_are_refused(nodes, shapes):
    with pytest.raises(BadInputError, match="from 1 to 1024 shapes"):
        measure(nodes, shapes, seed=0)
