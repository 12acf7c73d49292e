"""`run -i` and `run -t`: a job that lasts as long as this command is attached to it.

what happens                      the job
a signal, or a closed terminal    is cancelled
it is evicted, requeued or lost   is cancelled, since a second run would have neither its state nor its input
the stream is lost                goes on if it has a terminal, to which this attaches again
this command is killed            is stopped by its shim, once it has had no client for a minute
"""

import asyncio
import signal
import time
from contextlib import suppress

from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError, BadInputError, ForbiddenError, UnavailableError
from apportion.views import AllocationView, LiveJobView
from apportion_cli.foreground import StatusNotes, exit_status
from apportion_cli.interactive import own_terminal
from apportion_cli.interactive.own_terminal import Wishes
from apportion_ops import signals
from apportion_reports.terminal import note, warn

_MIN_POLL_S, _MAX_POLL_S = 0.02, 0.5
_PATIENCE_S = 120
_INTERRUPTIONS = {"evicted": "was evicted", "moved": "was stopped to be moved", "lost": "was lost"}


async def run_attached(client: Client, job: Job, *, replace: bool) -> int:
    """Submit the job, lend it this terminal until it ends, and return the exit status."""
    stops: asyncio.Queue[signal.Signals] = asyncio.Queue()
    signals.on_stop(stops.put_nowait)
    receipt = await client.submit([job], replace=replace)
    warn(*receipt.warnings)
    if receipt.results[0].effect == "unchanged":
        raise BadInputError(f"job {job.name} already exists, so nothing new runs; choose another --name, or --replace")
    session = asyncio.create_task(_Session(client, job).run())
    stop = asyncio.create_task(stops.get())
    await asyncio.wait((session, stop), return_when=asyncio.FIRST_COMPLETED)
    if stop.done():
        signals.cancel_on_stop()
        try:
            await client.cancel([job.name])  # First, or the loss of its client would make it fail.
        finally:
            session.cancel()
            await asyncio.gather(session, return_exceptions=True)
        note(f"job {job.name} is cancelled")
        return 128 + stop.result()
    stop.cancel()
    try:
        return session.result()
    except (ApportionError, OSError) as error:
        with suppress(ApportionError):
            await client.cancel([job.name])
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        raise


class _Session:
    def __init__(self, client: Client, job: Job) -> None:
        self._client, self._name, self._wishes = client, job.name, Wishes(job.stdin, job.tty)
        self._notes = StatusNotes(is_new=True)
        self._allocation: int | None = None  # The attempt that it has been attached to.
        self._has_exited = False
        self._lost_at: float | None = None

    async def run(self) -> int:
        poll_s = _MIN_POLL_S
        while True:
            try:
                attempt = await self._own_attempt()  # First, so that a job that ends with it is seen to have ended.
                job = await self._client.job(self._name)
                if attempt and (attempt.outcome in _INTERRUPTIONS or (attempt.ended_at and not job.ended_at)):
                    return await self._give_up(job, attempt)
                if job.ended_at:
                    return exit_status(job)
                if not attempt:
                    self._notes.update(job, [])
                if job.state == "running" and not self._has_exited:
                    await self._attach()
                    poll_s = _MIN_POLL_S
                else:
                    self._lost_at = None
            except UnavailableError as error:
                self._bear(error)
            await asyncio.sleep(poll_s)
            poll_s = min(1.2 * poll_s, _MAX_POLL_S)

    async def _own_attempt(self) -> AllocationView | None:
        attempts = await self._client.history(job=self._name, current=True) if self._allocation else []
        return next((it for it in attempts if it.id == self._allocation), None)

    async def _attach(self) -> None:
        try:
            async with self._client.enter(self._name, size=own_terminal.size()) as process:
                if self._lost_at and self._allocation:
                    note(f"attached to job {self._name} again; some of its output may be missing")
                self._allocation, self._lost_at = process.allocation, None
                await own_terminal.connect(process, self._wishes)
                self._has_exited = True
        except ForbiddenError:
            raise
        except BadInputError as error:
            # The job may have been stopped just now, which the next look at it tells better.
            await asyncio.sleep(_MAX_POLL_S)
            if (await self._client.job(self._name)).state == "running":
                raise error from None

    def _bear(self, error: UnavailableError) -> None:
        """Raises it if there is no point in trying again."""
        has_lost_pipes = self._allocation and not self._wishes.tty and not self._has_exited
        if has_lost_pipes or self._client.is_refused:
            raise error
        if self._lost_at is None:
            self._lost_at = time.monotonic()
            note(f"{error}; trying again for {_PATIENCE_S} s")
        elif time.monotonic() - self._lost_at > _PATIENCE_S:
            raise error

    async def _give_up(self, job: LiveJobView, attempt: AllocationView) -> int:
        what = _INTERRUPTIONS.get(str(attempt.outcome), "was stopped")
        note(f"job {job.name} {what}{f': {attempt.reason}' if attempt.reason else ''}")
        if not job.ended_at:
            await self._client.cancel([job.name])
            note("it is cancelled, since an interactive job does not run again")
        return 1
