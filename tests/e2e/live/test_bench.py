"""The benchmarks of the live services run and count. How fast is not for a test to say."""

import json
import shlex

import pytest

from apportion.errors import BadInputError
from apportion_bench.peer import run_peer


def test_two_shards_with_the_same_work_decide_alike_beside_a_peer(up):
    peer = {"peer": "other", "bound_per_s": 2.5, "latency_ms": {"p50": 1}}
    command = shlex.join(["printf", "noise\\n%s\\n", json.dumps(peer)])
    result = up.json("bench", "throughput", "--nodes", 8, "--shards", 2, "--through", "apply", "--peer", command)
    assert (result["nodes"], result["jobs"], result["alike"], result["peer"]) == (16, 96, True, peer)
    assert 48 < result["placed"] <= 96
    assert result["placedPerSecond"] == result["placed"] / result["seconds"]


def test_a_probe_is_placed_behind_a_backlog(up):
    options = "--nodes 8 --jobs 2000 --queues 20 --obstacle limits --probes 2"
    result = up.json("bench", "backlog", *options.split())
    assert (result["waiting"] > 2000, result["latency"]["probes"]) == (True, 2)


def test_a_cluster_places_again_after_each_restart(up):
    result = up.json("bench", "scale", "--nodes", 4, "--copies", 2, "--jobs", 300, "--queues", 3)
    assert [each["of"] for each in result["restarts"]] == ["placement", "the ledger", "all four"]
    assert result["peakBytes"].keys() == {"ledger", "registry", "placement", "preemption", "agent"}


def test_a_standby_takes_over_from_a_killed_ledger(up):
    (takeover,) = up.json("bench", "failover", "--service", "ledger", "--fault", "kill", "--runs", 1)["takeovers"]
    assert (takeover["service"], takeover["fault"], takeover["targetSeconds"]) == ("ledger", "kill", 5)
    assert takeover["seconds"] == [takeover["medianSeconds"]] == [takeover["worstSeconds"]]


@pytest.mark.parametrize(("command", "cause"), [("false", "status 1"), ("echo {}", "required"), ("'", "quotation")])
def test_a_peer_that_reports_nothing_is_an_error(command, cause):
    with pytest.raises(BadInputError, match=cause):
        run_peer(command)
