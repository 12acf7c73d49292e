import pytest

from apportion.messages import Receipt, Result
from apportion.views import JobView, PlanView, QueueView, ReplicaView
from apportion_reports import tables
from apportion_reports.terminal import table


def queue(name, parent=None, **numbers):
    empty = {key: {} for key in ("quota", "limit", "allocated", "requested", "fair_share")}
    return QueueView(name=name, parent=parent, shard="default", priority=100, **empty | numbers)


def test_columns_align_and_empty_ones_are_left_out():
    assert table(("A", "B", "C"), [("long", None, 0), ("x", "", 12)]) == ["A     C", "long  0", "x     12"]
    assert table(("A", "B"), []) == ["A  B"]


def test_text_cannot_steer_the_terminal_or_forge_a_row():
    assert table(("A",), [("\x1b[2J\n\x9b\u202eé",)])[1] == "\\x1b[2J\\n\\x9b\\u202eé"


def test_a_queue_has_a_line_for_each_gpu_class_that_it_bounds_or_asks_for():
    unused = {"quota": 0, "limit": None, "allocated": 0, "requested": 0, "fair_share": 0}
    classes = {"h100": unused | {"quota": 4, "allocated": 2, "requested": 6, "fair_share": 5}, "a100": unused}
    [_, _, line] = tables.queues([queue("q", gpu_classes=classes)])
    assert line.split() == ["gpu", "(h100)", "4", "unlimited", "5", "2", "6"]


def test_queues_are_drawn_as_a_tree_with_a_line_for_each_resource():
    views = [
        queue("leaf", "a", limit={"gpu": 2}),
        queue("root"),
        queue("a", "root", quota={"gpu": 0.5}, requested={"memory": 1 << 30}),
        queue("b", "root"),
    ]
    assert tables.queues(views) == [
        "QUEUE       SHARD    PRIORITY  RESOURCE  QUOTA      LIMIT      FAIR SHARE  ALLOCATED  REQUESTED",
        "root        default  100       gpu       unlimited  unlimited  0           0          0",
        "|- a        default  100       gpu       0.5        unlimited  0           0          0",
        "|  |                           memory    unlimited  unlimited  0           0          1Gi",
        "|  `- leaf  default  100       gpu       unlimited  2          0           0          0",
        "`- b        default  100       gpu       unlimited  unlimited  0           0          0",
    ]


def test_a_waiting_job_s_place_and_start_are_shown_only_if_some_job_has_them():
    def lines(**outlook):
        fields = {"state": "pending", "replicas": 1, "running": [], "evicted": 0, "moved": 0, "reason": "full"}
        return tables.plan(PlanView(jobs=[JobView(name="j", queue="q", **fields, **outlook)]))[:2]

    assert lines(jobs_ahead=0) == ["JOB  QUEUE  STATE    REPLICAS  REASON", "j    q      pending  0/1       full"]
    assert lines(jobs_ahead=2, expected_start=5430) == [
        "JOB  QUEUE  STATE    REPLICAS  AHEAD  STARTS    REASON",
        "j    q      pending  0/1       2      in 1h30m  full",
    ]


def test_a_very_deep_tree_is_drawn():
    assert len(tables.queues([queue(f"q{n}", f"q{n - 1}") for n in range(1000)])) == 1001


def test_only_pending_reasons_are_cut_and_one_hint_serves_all_of_them():
    def job(name, state, reason):
        return JobView.model_construct(name=name, state=state, reason=reason)

    failed, brief = job("f", "failed", "It exited. Twice"), job("b", "pending", "it needs 0.5 gpu")
    long = [job(name, "pending", "all GPUs are busy. It asks for 1 gpu. More") for name in "xy"]
    assert [tables.short_reason(it) for it in (failed, brief, long[0])] == [
        "It exited. Twice",
        "it needs 0.5 gpu",
        "all GPUs are busy",
    ]
    assert tables.explain_hint([failed, brief]) == []
    assert tables.explain_hint([brief, long[0]]) == ["for details: apportion explain job x"]
    assert tables.explain_hint(long, ["a b", "c"])[0].endswith(": apportion explain job NAME --from 'a b' c")


@pytest.mark.parametrize(
    ("state", "replicas"), [("pending", "0/4"), ("succeeded", "4"), ("failed", "4"), ("cancelled", "4")]
)
def test_a_job_that_has_ended_is_not_shown_as_short_of_replicas(state, replicas):
    job = JobView(name="j", queue="q", state=state, replicas=4, running=[], evicted=0, moved=0, reason=None)
    assert tables.plan(PlanView(jobs=[job]))[1].split() == ["j", "q", state, replicas]


def test_devices_are_shown_as_ranges():
    assert tables.place(ReplicaView(node="n", gpus=[6, 0, 1, 2, 3, 8, 9], cpu_mode="dedicated")) == "n (gpu 0-3,6,8-9)"


def test_a_large_receipt_is_counted():
    jobs = [Result(kind="job", name=f"j{n}", effect="created") for n in range(1200)]
    receipt = Receipt(results=[Result(kind="queue", name="q", effect="unchanged"), *jobs])
    assert tables.receipt(receipt) == ["1 queue unchanged", "1,200 jobs created"]
