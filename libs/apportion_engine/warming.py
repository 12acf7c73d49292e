"""Compiling or loading the kernels when a service starts, so that no round has to wait for that."""

from apportion.amounts import GPU, MILLI
from apportion_engine.model.state import State
from apportion_engine.records.changes import Configured, JobAdded, NodeSet
from apportion_engine.records.job_record import JOB_RECORD_VERSION, JobRecord
from apportion_engine.records.values import Hardware, QueueSpec, Request
from apportion_engine.scoring.backends import Scoring, choose_backend
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Session
from apportion_engine.sieve import Moves, Sieve, Way


def warm_up(scoring: Scoring) -> None:
    """For placement. `auto` leaves the GPU and its memory to jobs until a shard is large."""
    state = _state()
    shape = state.jobs[0].shape
    for backend in dict.fromkeys((choose_backend("cpu", nodes=0), choose_backend(scoring, nodes=0))):
        scorer = Scorer(state, backend)
        scorer.fitting([shape])
        scorer.place([(Ask(shape), 1)])
    Sieve(state).may_fit([shape], counts_stopping_as_free=True)
    Sieve(state).fitting(Session(state, 0), counts_stopping_as_free=True)


def warm_up_preemption() -> None:
    warm_up("cpu")
    state = _state()
    session, sieve, job = Session(state, 0), Sieve(state), state.jobs[0]
    sieve.due_a_hold(session, None)
    sieve.nodes_but_for_overtakers(session, job)
    sieve.hopeful(session, Way.RECLAIM, Moves.NONE)
    sieve.take_in_order(session, job, Way.RECLAIM, 0, Moves.NONE)
    sieve.take_by_loss(session, job, Way.RECLAIM, 0, (), ())
    sieve.nodes_with_room(session, job)
    list(sieve.first_within_fair_share(session))


def _state() -> State:
    state = State()
    state.apply(NodeSet("node", Hardware(((GPU, MILLI),), 0, 0, MILLI), {}, "ready", simulated=True))
    state.apply(Configured("disabled", "defrag", 0, 0, [QueueSpec("all", None, 0, None, {})]))
    request = Request(((GPU, (MILLI // 2, False)),), shared_cpu=False, require=(), prefer=(), has_command=False)
    state.apply(JobAdded(0, "job", "all", JobRecord(JOB_RECORD_VERSION, 0, True, 1, 1, request, 0, 0), 0))
    return state
