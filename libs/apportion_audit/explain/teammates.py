"""How the users of a leaf share it: whose turn it is, and which cap of `perUser` binds."""

from collections.abc import Iterator

from apportion.views import GPU_HOUR
from apportion.words import counted, some
from apportion_audit.wording import gpu_hours, gpus
from apportion_engine import (
    GPU_COLUMN,
    RUNNING,
    Job,
    Queue,
    State,
    UserCap,
    counted_by_cap,
    is_capped,
    turn_of_job,
)


def how_users_share(state: State, queue: Queue) -> Iterator[str]:
    if not queue.children and len(queue.users) > 1:
        yield f"{_rule(state)}, among jobs of equal priority."
    if queue.user_caps:
        caps = [
            f"{write_cap(state, it, it.most)}{f' in all of {it.queue.name}' * (it.queue is not queue)}"
            for it in queue.user_caps
        ]
        yield f"Each user may have {some(caps, len(caps))}."


def _rule(state: State) -> str:
    verb = "has used" if state.settings.usage_half_life_ms else "holds"
    return f"Users take turns, and the one who {verb} least goes first"


def whose_turn(state: State, job: Job) -> Iterator[str]:
    """Nothing if no teammate waits. One who is at a cap has no turn."""
    leaf, user, priority = job.queue, job.record.user, job.record.priority
    if not _can_take_a_turn(state, job):
        return
    others = [it for it, _ in state.first_pending_jobs(leaf) if it.record.user != user and _can_take_a_turn(state, it)]
    if higher := sorted({it.record.user for it in others if it.record.priority > priority}):
        yield f"Waiting jobs of {some(higher)} have a higher priority, and go first."
    if not (
        equal := [it for it in others if it.record.priority == priority and it.shape.wants_gpus == job.shape.wants_gpus]
    ):
        return
    places = {it: (turn_of_job(state, it), it.rank) for it in (job, *equal)}
    ahead = sorted((it for it in equal if places[it] < places[job]), key=places.__getitem__)
    users = [_standing(state, leaf, name) for name in dict.fromkeys(it.record.user for it in ahead)]
    rule, own = _rule(state), _standing(state, leaf, user)
    yield f"{rule}: {some(users)} before {own}." if users else f"{rule}: that is {own}."


def _can_take_a_turn(state: State, job: Job) -> bool:
    fit = state.layout.fit(job.shape)
    return fit.could_ever_fit(job.increment) and not is_capped(job, fit)


def _standing(state: State, leaf: Queue, user: str) -> str:
    used = f", {gpu_hours(state.past_usage.of_user(leaf.name, user) / GPU_HOUR)}" * bool(
        state.settings.usage_half_life_ms
    )
    return f"{user} ({gpus(leaf.users[user].allocated[GPU_COLUMN])}{used})"


def binding_caps(state: State, job: Job) -> dict[UserCap, int]:
    """The caps that its next increment would exceed, each with what that increment counts for."""
    charge = state.layout.fit(job.shape).least.charge
    more = {column: amount * job.increment for column, amount in charge} | {RUNNING: int(not job.active)}
    caps = (it for it in job.queue.user_caps if more.get(it.column))
    return {it: more[it.column] for it in caps if counted_by_cap(job, it, with_holds=False) + more[it.column] > it.most}


def what_frees(state: State, job: Job, cap: UserCap, needed: int) -> str:
    """Advice for the job's user, who would count for `needed` more against that cap."""
    user, allows = job.record.user, f"Queue {cap.queue.name} allows each user {write_cap(state, cap, cap.most)}"
    running = (it for leaf in cap.queue.leaves() for it in state.running.get(leaf, ()) if it.job.record.user == user)
    counting = (it for it in running if cap.column == RUNNING or cap.column in dict(it.footprint.charge))
    others = list(dict.fromkeys(it.job.name for it in counting if it.job is not job))
    if needed > cap.most:
        return f"Submit it {'to another queue' if cap.column == RUNNING else 'with a smaller request'}. {allows}."
    if not others:
        return f"No action needed: it has as many replicas as its user may have. {allows}."
    excess = counted_by_cap(job, cap, with_holds=False) + needed - cap.most
    freed = (
        f"{excess:,} of {user}'s jobs to end"
        if cap.column == RUNNING
        else f"{user}'s jobs to free {write_cap(state, cap, excess)}"
    )
    return f"Wait for {freed}, or cancel some of them: {some(others)}."


def write_cap(state: State, cap: UserCap, amount: int) -> str:
    if cap.column == RUNNING:
        return counted(amount, "running job")
    return f"{state.columns.show(cap.column, amount)} {state.columns.names[cap.column]}"
