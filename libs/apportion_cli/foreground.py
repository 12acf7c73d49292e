"""Running a job like a local command: its output and its exit status become ours, and Ctrl-C cancels it."""

import asyncio
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError, NotFoundError
from apportion.messages import Receipt
from apportion.views import AllocationView, LiveJobView
from apportion_cli.job_output import JobOutput, to_own_streams
from apportion_ops import signals
from apportion_reports import tables
from apportion_reports.terminal import note, warn

_QUIET_AT_FIRST_S = 0.5
_REASON_EVERY_S = 10
_PROGRESS_EVERY_S = 2
_INTERRUPTIONS = {"evicted": "was evicted", "moved": "is being moved", "lost": "was lost"}


async def submit_one(client: Client, job: Job, *, replace: bool) -> Receipt:
    """If that starts nothing, a warning says so."""
    receipt = await client.submit([job], replace=replace)
    warn(*receipt.warnings)
    if receipt.results[0].effect == "unchanged":
        for existing in await client.jobs([job.name], fold=True):
            remedy = "give --replace" if existing.ended_at else "cancel it and give --replace"
            cause = f"job {job.name} already exists ({existing.state}), so nothing new runs"
            warn(f"{cause}; choose another --name, or {remedy}")
    return receipt


async def run_in_foreground(client: Client, job: Job, *, replace: bool) -> int:
    """Submit the job, follow it until it ends, and return the exit status."""
    stops: asyncio.Queue[signal.Signals] = asyncio.Queue()
    signals.on_stop(stops.put_nowait)  # Before submitting, so that no signal leaves a job behind.
    is_new = (await submit_one(client, job, replace=replace)).results[0].effect != "unchanged"
    following = asyncio.create_task(
        JobOutput(client, job.name, to_own_streams).follow(StatusNotes(is_new=is_new).update)
    )
    stop = asyncio.create_task(stops.get())
    await asyncio.wait((following, stop), return_when=asyncio.FIRST_COMPLETED)
    if stop.done():
        note(f"cancelling job {job.name}; interrupt again to leave without waiting for it")
        signals.cancel_on_stop()
        with suppress(asyncio.CancelledError, OSError):
            await client.cancel([job.name])
            await following
        return 128 + stop.result()
    try:
        return exit_status(following.result())
    except NotFoundError:
        note(f"job {job.name} was deleted")
        return 1
    except OSError as error:
        await client.cancel([job.name])
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        raise ApportionError(f"cancelled job {job.name}, as its output cannot be written: {error.strerror}") from None


def exit_status(job: LiveJobView) -> int:
    """The exit status for a job that has ended. If it is not 0, a note says why."""
    if job.state == "succeeded":
        return 0
    if job.state == "cancelled":
        by = "" if job.cancelled_by in (None, job.user) else f" by {job.cancelled_by}"
        why = f": {job.reason}" if job.reason and not job.cancelled_by else ""
        note(f"job {job.name} was cancelled{by}{why}")
        return 1
    note(f"job {job.name} failed: {job.reason or f'exit status {job.exit_code}'}")
    return job.exit_code or 1


class StatusNotes:
    """Reports why a job waits or was stopped, and when it then starts. A job that starts at once gets no notes.

    Unless the job `is_new`, the attempts that had been stopped before the first update are not reported. Of an
    array it reports the progress instead, ever more rarely as that goes on, since a sweep may take days.
    """

    def __init__(self, *, is_new: bool) -> None:
        self._skips_next_stops = not is_new
        self._quiet_until = time.monotonic() + _QUIET_AT_FIRST_S
        self._last_reason: str | None = None
        self._reported_attempts: set[int] = set()
        self._was_delayed = False
        self._gave_hint = False
        self._last_progress, self._progress_at, self._began = "", 0.0, time.monotonic()

    def update(self, job: LiveJobView, attempts: Sequence[AllocationView]) -> None:
        if job.array:
            self._report_progress(job, tables.array_progress(job.array))
            return
        stopped = [it for it in attempts if it.outcome in _INTERRUPTIONS and it.id not in self._reported_attempts]
        self._reported_attempts.update(it.id for it in stopped)
        if self._skips_next_stops:
            stopped, self._skips_next_stops = [], False
        outlook = ", and will run again" if job.state in ("pending", "starting", "running") else ""
        for outcome, reason in dict.fromkeys((str(it.outcome), it.reason) for it in stopped):
            note(f"job {job.name} {_INTERRUPTIONS[outcome]}{outlook}{f': {reason}' if reason else ''}")
            self._was_delayed = True
        if job.state == "pending":
            self._report_waiting(job)
        elif job.state == "running" and self._was_delayed:
            nodes = ", ".join(dict.fromkeys(replica.node for replica in job.running))
            note(f"job {job.name} runs{' again' if self._reported_attempts else ''} on {nodes}")
            self._last_reason, self._was_delayed, self._quiet_until = None, False, 0

    def _report_progress(self, job: LiveJobView, progress: str) -> None:
        now = time.monotonic()
        if progress != self._last_progress and (now >= self._progress_at or job.ended_at):
            note(f"array {job.name}: {progress}")
            self._last_progress, self._progress_at = progress, now + max((now - self._began) / 50, _PROGRESS_EVERY_S)
        if job.state == "pending":
            self._report_waiting(job)

    def _report_waiting(self, job: LiveJobView) -> None:
        reason = tables.short_reason(job)
        if not reason or reason == self._last_reason or time.monotonic() <= self._quiet_until:
            return
        hint = [] if self._gave_hint else tables.explain_hint([job])
        verb = "is" if reason.startswith("waiting for job ") else "waits:"
        note(f"job {job.name} {verb} {reason}", *hint)
        self._gave_hint |= bool(hint)
        self._last_reason, self._was_delayed, self._quiet_until = reason, True, time.monotonic() + _REASON_EVERY_S
