"""A run of every kernel on a shard of one node, after which none is left to compile or load."""

from apportion.amounts import GPU, MILLI
from apportion_engine.model.changes import Configured, Hardware, JobAdded, NodeSet, QueueSpec, Request
from apportion_engine.model.state import State
from apportion_engine.scoring import Path
from apportion_engine.scoring.scorer import Ask, Scorer


def rehearse(path: Path) -> None:
    state = State()
    state.apply(NodeSet("node", Hardware(((GPU, MILLI),), 0, 0, MILLI), {}, "ready", simulated=True))
    state.apply(Configured("disabled", "defrag", 0, 0, [QueueSpec("all", None, 0, None, {})]))
    request = Request(((GPU, (MILLI // 2, False)),), shared_cpu=False, require=(), prefer=(), has_command=False)
    state.apply(JobAdded(0, "job", "all", 0, True, 1, 1, request, 0, 0, 0))
    shape = state.shapes[request]
    scorer = Scorer(state, path)
    scorer.fitting([shape])
    scorer.place([(Ask(shape), 1)])
