"""The live cases of `bench busy` run, and count correctly. No test judges their speed."""


def results(up, case, size, probes):
    return up.json("bench", "busy", case, "--size", size, "--probes", probes)["cases"][case]["results"]


def test_a_job_within_its_quota_reclaims_on_a_busy_cluster(up):
    (result,) = results(up, "reclaim", size=3, probes=4)
    assert (result["nodes"], result["backlog"], result["waits"]["probes"]) == (60, 300, 4)
    assert result["withVictims"] >= 2
    assert {"ledger", "placement", "preemption"} <= result["peakBytes"].keys()


def test_a_small_job_is_placed_behind_each_flood(up):
    found = results(up, "flood", size=1, probes=2)
    assert [(it["nodes"], it["waiting"], it["waits"]["probes"]) for it in found] == [(20, 200, 2), (20, 2000, 2)]
