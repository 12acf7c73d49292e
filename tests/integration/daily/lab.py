"""A ledger with two shards, in which a test submits jobs and ends them by name.

After every step it checks that a restarted ledger and a follower would have the same jobs.
"""

from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError
from apportion.messages import HistoryQuery, JobsQuery
from apportion.views import AllocationView, LiveJobView
from apportion_engine import views

ANN = Caller("submitter", "ann", ("lab",), account="ann")
BOB = Caller("submitter", "bob", ("lab",), account="bob")
LEAD = Caller("submitter", "lea", ("lab",), account="lea", is_lead=True)
QUEUES = [
    {"name": "lab"},
    {"name": "q", "parent": "lab"},
    {"name": "r", "parent": "lab"},
    {"name": "far", "shard": "b"},
]


def _jobs_of(states):
    return {
        (shard, it.id, it.name, it.queue.name, it.record, it.gate, it.waiting_since_ms, *sorted(it.succeeded))
        for shard, state in states.items()
        for it in state.jobs.values()
    }


class Lab:
    def __init__(self, rig):
        self.rig = rig

    async def start(self):
        nodes = self.rig.node("n", resources={"gpu": 4}), self.rig.node("m", shard="b", resources={"gpu": 4})
        await self.rig.batch(self.rig.apply(shards=[{"name": "b"}], queues=QUEUES), *nodes)
        return self

    async def do(self, *acts):
        """Commit them as one batch, and then place what fits. Returns the last one's answer, or raises its refusal."""
        rig = self.rig
        rig.now_ms += 10_000
        *_, answer = await rig.batch(*acts)
        await rig.batch(rig.plan(), rig.plan("b"))
        before = _jobs_of(rig.states)
        assert _jobs_of(rig.followers) == before
        await rig.restart()
        assert _jobs_of(rig.states) == before
        if isinstance(answer, BadInputError):
            raise answer
        return answer

    def submitting(self, *jobs, caller=OWNER, **options):
        return self.rig.apply(caller, jobs=[{"queue": "q", "resources": {"gpu": 1}} | it for it in jobs], **options)

    async def submit(self, *jobs, **options):
        return await self.do(self.submitting(*jobs, **options))

    async def change(self, verb, *jobs, **fields):
        return await self.do(self.rig.change(verb, *jobs, **fields))

    async def rerun(self, *jobs, **fields):
        return await self.do(self.rig.rerun(*jobs, **fields))

    def exiting(self, name, exit_code=0, replica=None):
        rows = [it for it in self.rig.ledger.allocations.rows.values() if it.job == name and it.launched_ms]
        return [self.rig.report(it.id, "exited", exit_code) for it in rows if replica in (None, it.replica)]

    async def end(self, *names, exit_code=0, replica=None):
        await self.do(*(act for name in names for act in self.exiting(name, exit_code, replica)))

    @property
    def running(self):
        return sorted({it.job for it in self.rig.ledger.allocations.rows.values() if not it.stopping_ms})

    async def jobs(self, *names, **query):
        return await self.rig.query("jobs", LiveJobView, JobsQuery(names=names or None, **query))

    async def names(self, *names, **query):
        return [it.name for it in await self.jobs(*names, **query)]

    async def job(self, name):
        [job] = await self.jobs(name, fold=True)
        return job

    async def history(self, job, **query):
        return await self.rig.query("history", AllocationView, HistoryQuery(job=job, **query))

    def requested(self, queue="q"):
        """The GPUs that the queue holds and waits for."""
        [view] = (it for it in views.queue_views("default", self.rig.states["default"]) if it.name == queue)
        return view.requested.get("gpu", 0)


def effects(answer):
    return {it.name: it.effect for it in getattr(answer, "results", answer)}
