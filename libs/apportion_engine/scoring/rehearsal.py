"""A run of every kernel on a shard of one node, after which none is left to compile or load."""

from apportion.amounts import GPU, MILLI
from apportion_engine.changes import Hardware, NodeSet, Request
from apportion_engine.jobs import Shape
from apportion_engine.scoring import Path
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.state import State


def rehearse(path: Path) -> None:
    state = State()
    state.apply(NodeSet("node", Hardware(((GPU, MILLI),), 0, 0, MILLI), {}, "ready", simulated=True))
    shape = Shape(Request(((GPU, (MILLI, False)),), shared_cpu=False, require=(), prefer=(), has_command=False))
    scorer = Scorer(state, path)
    scorer.fitting([shape])
    scorer.place([(Ask(shape), 1)])
