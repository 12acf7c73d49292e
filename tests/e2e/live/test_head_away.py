"""Real jobs on another agent, while `up` is away for longer than their lease."""

import signal
import time

import pytest

from tests.support.waiting import wait_until

QUICK = "--no-agent", "--scoring", "cpu"
LOST_AFTER_S = 10


@pytest.fixture
def agent(up):
    up.start(*QUICK)
    up.apply({"shards": [{"name": "default", "lostAfter": f"{LOST_AFTER_S}s"}], "queues": [{"name": "q"}]})
    yield up.agent("far", "--cpu", "1")
    (up.folder / "all.go").touch()


def start(up, **fields_by_name):
    """Each job notes its starts and any SIGTERM, and succeeds once the file NAME.go exists."""

    def job(name, fields):
        script = (
            f"trap 'echo stopped >> {name}.notes; exit 1' TERM; echo started >> {name}.notes; "
            f"until [ -e {name}.go -o -e all.go ]; do sleep 0.1; done; echo done >> {name}.notes"
        )
        how = {"command": ["sh", "-c", script], "workdir": str(up.folder), "resources": {"cpu": 0.1, "memory": "64Mi"}}
        return {"name": name, "queue": "q", **how, **fields}

    up.apply({"jobs": [job(*it) for it in fields_by_name.items()]})
    wait_until(lambda: all(notes(up, name) for name in fields_by_name) and set(states(up)) == {"running"}, 120)


def notes(up, name):
    file = up.folder / f"{name}.notes"
    return file.read_text().split() if file.exists() else []


def states(up):
    return [it["state"] for it in up.json("get", "jobs")]


def outcomes(up, name):
    return [it["outcome"] for it in up.json("history", "--job", name)]


def test_after_an_orderly_stop_jobs_finish_untouched_and_later_a_silent_node_is_lost(up, agent):
    start(up, early={}, late={})
    assert (up.stop(), "could not extend" in up.output) == (0, False)
    time.sleep(LOST_AFTER_S + 1)
    (up.folder / "early.go").touch()
    wait_until(lambda: "done" in notes(up, "early"))
    up.start(*QUICK)
    wait_until(lambda: outcomes(up, "early") == ["succeeded"])
    assert (notes(up, "early"), notes(up, "late"), outcomes(up, "late")) == (["started", "done"], ["started"], [None])

    agent.kill()
    wait_until(lambda: outcomes(up, "late") == ["lost"], 60)
    assert notes(up, "late") == ["started", "stopped"]


def test_after_a_kill_only_jobs_that_keep_running_do_and_a_lost_node_stops_those_on_its_return(up, agent):
    start(up, plain={}, kept={"onDisconnect": "keepRunning"}, longer={"onDisconnect": "keepRunning"})
    up.kill()
    time.sleep(LOST_AFTER_S + 1)
    wait_until(lambda: notes(up, "plain") == ["started", "stopped"])
    up.start(*QUICK)
    wait_until(lambda: outcomes(up, "plain") == ["lost", None], 60)
    (up.folder / "kept.go").touch()
    wait_until(lambda: outcomes(up, "kept") == ["succeeded"])
    assert notes(up, "kept") == ["started", "done"]

    agent.send_signal(signal.SIGSTOP)
    wait_until(lambda: outcomes(up, "longer") == ["lost"], 60)
    assert notes(up, "longer") == ["started"]
    agent.send_signal(signal.SIGCONT)
    wait_until(lambda: notes(up, "longer") == ["started", "stopped", "started"], 60)
