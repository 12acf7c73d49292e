"""KAI's time-based fair share in the dry run."""

import pytest

from apportion_audit.explain.queue import explain_queue
from tests.support.audit.kai_exports import gauge, group, node, pod, queue, says, snapshot, with_plugin

HOUR_MS = 3_600_000
USED = gauge("queue_gpu_usage", {"a": 0.9, "b": 0.1})


def exported(params=None, **config):
    pods = [pod(f"{name}{index}", name) for name in "ab" for index in range(8)]
    items = queue("a"), queue("b"), node("n"), group("a", "a"), group("b", "b"), *pods
    return snapshot(*items, config={"usageDBConfig": {"clientType": "prometheus", "usageParams": params}, **config})


@pytest.mark.parametrize(
    ("params", "hours"),
    [({"halfLifePeriod": "10h0m0s"}, 10), ({"windowSize": "2w", "halfLifePeriod": "0s"}, 168), (None, 84)],
)
def test_the_half_life(read, params, hours):
    settings = read(exported(params), USED).states["default"].settings
    assert (settings.usage_half_life_ms, settings.max_move_loss_ms) == (hours * HOUR_MS, None)


def test_the_queue_that_used_more_gets_less_and_the_report_says_how_that_was_modelled(read):
    survey = read(exported(), USED)
    assert explain_queue(survey, "a").fair_share < 4 < explain_queue(survey, "b").fair_share
    assert says(survey, "time-based fair share", "by Apportion's rule")


def test_without_the_metric_the_report_says_that_it_is_ignored(read):
    survey = read(exported())
    assert explain_queue(survey, "a").fair_share == 4
    assert says(survey, "time-based fair share", "ignore it")


def test_a_k_value_of_0_switches_it_off(read):
    survey = read(exported(**with_plugin("proportion", kValue="0")["config"]), USED)
    assert explain_queue(survey, "a").fair_share == 4
    assert not says(survey, "time-based fair share")
