"""Fetching a job's output, attempt by attempt: from the agents that keep it, or else from the job's output files."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import islice

from apportion.client import Client
from apportion.errors import UnavailableError
from apportion.messages import Stream
from apportion.views import AllocationView, LiveJobView
from apportion_cli.output.attempts import Attempts, lineage
from apportion_cli.output.files import Files
from apportion_cli.output.marks import Marks
from apportion_cli.output.node_logs import CHUNKS_PER_TURN, NodeLogs, NotKeptError, Sink
from apportion_reports import tables
from apportion_reports.terminal import note

Watcher = Callable[[LiveJobView, Sequence[AllocationView]], None]
_MIN_POLL_S = 0.02
_MAX_POLL_S = 0.5
_MAX_ARRAY_POLL_S, _PAUSE_FACTOR = 2, 4
_ATTEMPTS_PER_TURN = 32  # However many run, a turn asks about no more than these.
_CLUSTER_TIMEOUT_S = 120
_AGENT_TIMEOUT_S = 15
_MAX_NOTES = 10


def to_own_streams(_: AllocationView, stream: Stream, data: bytes) -> None:
    buffer = (sys.stdout if stream == "stdout" else sys.stderr).buffer
    buffer.write(data)
    buffer.flush()


class JobOutput:
    """Passes each byte of a job's output to the sink once. If some is unavailable, it notes that and reads the rest.

    An array stands for all its jobs. Without a sink, it only follows the job's state. Without `replicas`, it reads all
    of them. `tail` leaves out all but the last lines that each replica has written to each stream so far.
    """

    def __init__(
        self,
        client: Client,
        job: str,
        sink: Sink | None,
        replicas: Collection[int] = (),
        *,
        all_runs: bool = False,
        marks: bool = False,
        tail: int | None = None,
    ) -> None:
        self._client, self._job, self._has_sink, self._tail = client, job, sink is not None, tail
        self._marks = Marks(sink) if sink and marks else None
        sink = self._marks or sink or to_own_streams
        self._attempts = Attempts(client, job, replicas, all_runs)
        self._logs = NodeLogs(client, sink)
        self._files = Files(client, self._attempts, sink, tail)
        self._is_following = False
        self._unread: dict[int, None] = {}  # In the order of their turns.
        self._uncut: defaultdict[tuple[str, int], list[AllocationView]] = defaultdict(list)  # Still to get `tail`.
        self._is_simulated: dict[str, bool | None] = {}  # None for a node that has been deleted.
        self._silent_since: dict[str, float] = {}
        self._read_from_files: set[str] = set()
        self._notes = 0

    async def so_far(self) -> None:
        """Read the output so far. If an agent does not answer, read the rest and then raise UnavailableError."""
        job = await self._begin()
        if not self._attempts.known:
            reason = tables.short_reason(job)
            note(f"job {job.name} has not run{f': {reason}' if reason else ''}", *tables.explain_hint([job]))
        missing: dict[str, AllocationView] = {}
        unread = (self._attempts.known[it] for it in list(self._unread))
        while turn := list(islice(unread, _ATTEMPTS_PER_TURN)):
            await self._prepare(turn)
            for attempt in turn:
                try:
                    await self._read_all(attempt)
                except UnavailableError:
                    missing.setdefault(attempt.node, attempt)
                self._finish(attempt)
        if missing:
            raise UnavailableError("\n".join(map(self._why_missing, islice(missing.values(), _MAX_NOTES))))

    async def follow(self, watch: Watcher | None = None) -> LiveJobView:
        """Read output until the job has ended, and return the job. It waits through a restart of the cluster."""
        self._is_following = True
        poll_s, lost_at, job = _MIN_POLL_S, None, None
        while True:
            try:
                asked_s = time.monotonic()
                job = await (self._refresh() if job else self._begin())
                lost_at, took_s = None, time.monotonic() - asked_s
                chunks = await self._take_turns()
            except UnavailableError as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    note(f"lost the connection to the cluster; trying again for {_CLUSTER_TIMEOUT_S} s")
                elif time.monotonic() - lost_at > _CLUSTER_TIMEOUT_S:
                    raise UnavailableError(f"{error}\njob {self._job} may still be running") from None
                continue
            if watch:
                watch(job, [] if job.array else list(self._attempts.known.values()))
            if job.ended_at and not self._unread:
                return job
            poll_s = _MIN_POLL_S if chunks else min(1.2 * poll_s, _MAX_POLL_S)
            if job.array:  # Counting the jobs of a large one is work for the ledger.
                poll_s = max(poll_s, min(_PAUSE_FACTOR * took_s, _MAX_ARRAY_POLL_S))
            await asyncio.sleep(poll_s if chunks < CHUNKS_PER_TURN else 0)

    async def _begin(self) -> LiveJobView:
        """A file is chosen before anything is read, since it cannot be once some of what it has was shown."""
        job = await self._refresh()
        attempts = [self._attempts.known[it] for it in self._unread]
        for attempt in attempts if self._tail is not None else ():
            self._uncut[lineage(attempt)].append(attempt)
        if len(past := [it for it in attempts if it.state == "ended" or not self._is_following]) > 1:
            await self._logs.probe(past)
        for attempt in past:
            if attempt.node in self._logs.silent:
                await self._choose_file(attempt)
        return job

    async def _refresh(self) -> LiveJobView:
        job, new = await self._attempts.refresh(with_members=self._has_sink)
        if self._marks:
            self._marks.learn(job, new)
        self._unread |= dict.fromkeys(it.id for it in new if self._has_sink)
        await self._learn_nodes({self._attempts.known[it].node for it in self._unread}.difference(self._is_simulated))
        self._unread = {it: None for it in self._unread if not self._is_simulated[self._attempts.known[it].node]}
        self._logs.silent = {node for node, is_simulated in self._is_simulated.items() if is_simulated is None}
        return job

    async def _learn_nodes(self, names: set[str]) -> None:
        if names:
            nodes = {node.name: node.simulated for node in await self._client.nodes()}
            if (simulated := list(filter(nodes.get, names))) and not any(self._is_simulated.values()):
                note(f"node {min(simulated)} is simulated: it runs no command and keeps no output")
            self._is_simulated |= {name: nodes.get(name) for name in names}

    async def _take_turns(self) -> int:
        """Read all the attempts that have ended, and the next few of the others. Returns the number of chunks."""
        unread = [self._attempts.known[it] for it in self._unread]
        due = [it for it in unread if it.state == "ended"]
        due += islice((it for it in unread if it.state != "ended"), _ATTEMPTS_PER_TURN)
        chunks = 0
        for at in range(0, len(due), _ATTEMPTS_PER_TURN):
            await self._prepare(turn := due[at : at + _ATTEMPTS_PER_TURN])
            for attempt in turn:
                chunks += await self._take_turn(attempt)
        return chunks

    async def _take_turn(self, attempt: AllocationView) -> int:
        self._unread[attempt.id] = self._unread.pop(attempt.id)
        try:
            chunks = await (self._read_all if attempt.state == "ended" else self._read)(attempt)
        except UnavailableError:
            if attempt.state == "ended":
                silent_s = time.monotonic() - self._silent_since.setdefault(attempt.node, time.monotonic())
                if silent_s > _AGENT_TIMEOUT_S or self._is_simulated[attempt.node] is None:
                    self._note(f"output of {self._name(attempt)} is missing: {self._why_missing(attempt)}")
                    self._finish(attempt)
            return 0
        self._silent_since.pop(attempt.node, None)
        if attempt.state == "ended":
            self._finish(attempt)
        return chunks

    async def _prepare(self, turn: Sequence[AllocationView]) -> None:
        turn = [it for it in turn if it.id not in self._files.chosen]
        if self._tail is not None:
            replicas = [attempts for it in turn if (attempts := self._uncut.pop(lineage(it), None))]
            await asyncio.gather(*(self._logs.keep_last(self._tail, attempts) for attempts in replicas))
        await self._logs.fetch_ahead(turn)

    async def _read_all(self, attempt: AllocationView) -> int:
        while (chunks := await self._read(attempt)) >= CHUNKS_PER_TURN:
            pass
        return chunks

    async def _read(self, attempt: AllocationView) -> int:
        """Returns the number of chunks. Raises UnavailableError."""
        if attempt.id not in self._files.chosen:
            try:
                # Lines that are written while the tail is being shown are not a part of it.
                stops_at_tail = self._tail is not None and not self._is_following
                return await self._logs.read(attempt, 1 if stops_at_tail else CHUNKS_PER_TURN)
            except NotKeptError:
                if not await self._choose_file(attempt):
                    whose = self._name(attempt) + self._files.whereabouts(attempt)
                    self._note(f"node {attempt.node} no longer keeps the output of {whose}")
                    return 0
            except UnavailableError:
                if (self._is_following and attempt.state != "ended") or not await self._choose_file(attempt):
                    raise
        self._files.show(attempt)
        return 0

    async def _choose_file(self, attempt: AllocationView) -> bool:
        path = await self._files.choose(attempt, self._logs.shown, only_ended=self._is_following)
        if path and attempt.node not in self._read_from_files:
            self._read_from_files.add(attempt.node)
            self._note(f"node {attempt.node} cannot give its output, so that is read from {path}")
        return bool(path)

    def _finish(self, attempt: AllocationView) -> None:
        del self._unread[attempt.id]
        self._logs.forget(attempt)

    def _why_missing(self, attempt: AllocationView) -> str:
        if self._is_simulated[attempt.node] is None:
            return f"node {attempt.node}, which kept the output, was deleted{self._files.whereabouts(attempt)}"
        return f"no connection to the agent of {attempt.node}, which keeps the output{self._files.whereabouts(attempt)}"

    def _name(self, attempt: AllocationView) -> str:
        return f"replica {attempt.replica}" + (f" of {attempt.job}" if attempt.job != self._job else "")

    def _note(self, text: str) -> None:
        self._notes += 1
        if self._notes <= _MAX_NOTES + 1:
            note(text if self._notes <= _MAX_NOTES else "further notes of this kind are left out")
