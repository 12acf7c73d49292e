"""The audit of a live cluster, and whether what it promises comes true."""

import os
import pty
import signal

from tests.support.audit.clusters import ADMINS_EXAMPLE, node, queue
from tests.support.waiting import wait_until


def allocated(up):
    return {it["name"]: it["allocated"]["gpu"] for it in up.json("get", "queues")}


def test_the_admins_example(up):
    up.start("--no-agent", "--scoring", "cpu")
    up.simulate(ADMINS_EXAMPLE["nodes"])
    up.child("preemption").send_signal(signal.SIGSTOP)
    team_a, batch, *others = (job | {"running": []} for job in ADMINS_EXAMPLE["jobs"])
    up.apply({"queues": ADMINS_EXAMPLE["queues"], "jobs": [team_a | {"name": "first", "replicas": 4}, *others]})
    wait_until(lambda: sum(allocated(up).values()) == 14)
    up.apply({"jobs": [batch]})
    wait_until(lambda: allocated(up)["batch"] == 26)
    up.apply({"jobs": [team_a | {"replicas": 16}]})
    history = up.json("history")

    wait_until(lambda: up.json("audit")["shards"][0]["measured"] == 39)
    text = up.cli("audit").stdout
    assert "team-a is starved of 12 GPUs that batch has borrowed." in text
    assert "It uses 4 of the 16 GPUs that it deserves, and batch is 18 over its quota." in text
    assert "Reclaim can return 12 GPUs now, by evicting batch-job (12 of the 15 that it would lose)" in text
    assert "archive has 9 GPUs at a utilisation of 3%" in text
    assert "it can start now, by evicting batch-job" in up.cli("explain", "job", "team-a-job").stdout
    assert up.json("explain", "queue", "team-a")["fairShare"] == 19
    assert [line.split()[1] for line in up.cli("top").stdout.splitlines()[4:6]] == [
        "###!!!!!!!!!",
        "######++++++++++++++",
    ]
    assert [it["id"] for it in up.json("history")] == [it["id"] for it in history]

    up.child("preemption").send_signal(signal.SIGCONT)
    wait_until(lambda: allocated(up) == {"team-a": 19, "batch": 11, "archive": 9, "team-c": 1})
    assert "Reclaimed to make room for job team-a-job" in up.json("explain", "job", "batch-job")["stops"][-1]
    report = up.json("audit", "--window", "7d")
    hours = {it["name"]: it["gpuHours"] for it in report["queues"]}
    assert (report["pairs"], [(it["rule"], it["replicas"]) for it in report["activity"]]) == ([], [("reclaim", 15)])
    assert (
        min(hours["team-a"]["starved"], hours["batch"]["borrowed"], hours["batch"]["lost"], hours["archive"]["idle"])
        > 0
    )
    assert (hours["team-c"]["idle"], hours["batch"]["starved"] < hours["team-a"]["starved"]) == (None, True)
    assert [it["queue"] for it in report["starvation"]][:1] == ["team-a"]
    assert "has records for only" in report["unknown"][0]
    assert up.cli("audit", "--window", "7d", "--output", "html").stdout.count("<figure>") == 4


def test_top_draws_again_on_a_terminal_until_it_is_interrupted(cluster):
    ours, theirs = pty.openpty()
    top, seen = cluster.spawn("top", "--interval", "0.1s", stdout=theirs), b""
    os.close(theirs)
    while seen.count(b"\x1b[H") < 3:
        seen += os.read(ours, 65536)
    top.send_signal(signal.SIGINT)
    assert (b"Shard sim" in seen, top.wait(30)) == (True, 130)
    os.close(ours)


def test_users_and_classes(up):
    def of(user, name, gpus, **more):
        return {"name": name, "user": user, "queue": "lab", "resources": {"gpu": gpus}, **more}

    up.start("--no-agent", "--scoring", "cpu")
    up.simulate([node("h", 8, **{"class": "h100"})])
    lab = queue("lab", 8, gpuClasses={"h100": {"quota": 6}}, perUser={"running": 2})
    up.apply({"queues": [lab], "jobs": [of("ann", "busy", 6, gpuUsage=0.9), of("ann", "notebook", 2, gpuUsage=0.02)]})
    idle = wait_until(lambda: up.json("audit", "--idle-after", "0s")["idleJobs"])
    assert [(it["job"], it["user"], it["gpus"]) for it in idle] == [("notebook", "ann", 2)]
    up.apply({"jobs": [of("ann", "third", 1), of("bob", "train", 4)]})

    up.environment["APPORTION_NATS_URL"] = up.cli(
        "credential", "issue", "bob", "--role", "submitter", "--queue", "lab", "--user", "bob"
    ).stdout.strip()
    report = up.json("audit")
    assert ([(it["user"], it["waitedSeconds"] > 0) for it in report["starvedUsers"]], report["idleJobs"]) == (
        [("bob", True)],
        [],
    )
    assert up.json("explain", "job", "train")["remedies"] == [
        "No single change to the job would start it. It has to wait for other jobs to end."
    ]
    (row,) = up.json("top")
    assert (row["requested"], row["capped"], row["gpuClasses"]["h100"]["borrowed"]) == (12, 1, 2)
    shown = [line.split() for line in up.cli("top").stdout.splitlines()]
    assert shown[-2:] == [["ann", "lab", "8", "2", "1"], ["bob", "lab", "0", "0", "1"]]
