"""Compiling or loading the kernels when a service starts, so that no round has to wait for that."""

from apportion.amounts import GPU, MILLI
from apportion_engine.model.state import State
from apportion_engine.records.changes import Configured, JobAdded, NodeSet
from apportion_engine.records.job_record import JOB_RECORD_VERSION, JobRecord
from apportion_engine.records.values import Hardware, QueueSpec, Request
from apportion_engine.scoring.backends import Backend, Scoring, choose_backend
from apportion_engine.scoring.scorer import Ask, Scorer


def warm_up(scoring: Scoring) -> None:
    """The CPU's kernels are always needed. `auto` leaves the GPU and its memory to jobs until a shard is large."""
    backend = choose_backend(scoring, nodes=0)
    _run_every_kernel("cpu")
    if backend == "gpu":
        _run_every_kernel("gpu")


def _run_every_kernel(backend: Backend) -> None:
    state = State()
    state.apply(NodeSet("node", Hardware(((GPU, MILLI),), 0, 0, MILLI), {}, "ready", simulated=True))
    state.apply(Configured("disabled", "defrag", 0, 0, [QueueSpec("all", None, 0, None, {})]))
    request = Request(((GPU, (MILLI // 2, False)),), shared_cpu=False, require=(), prefer=(), has_command=False)
    state.apply(JobAdded(0, "job", "all", JobRecord(JOB_RECORD_VERSION, 0, True, 1, 1, request, 0, 0), 0))
    shape, scorer = state.jobs.shapes[request], Scorer(state, backend)
    scorer.fitting([shape])
    scorer.place([(Ask(shape), 1)])
