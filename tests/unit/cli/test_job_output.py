"""What `logs` asks for and shows, against a stand-in for the cluster that counts the requests."""

from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from apportion.errors import BadInputError, UnavailableError
from apportion.messages import LogsReply, OutputFiles
from apportion.views import AllocationView, LiveJobView
from apportion_cli.job_output import JobOutput

NOW = datetime.now(UTC)


class Cluster:
    """Its agents are of a release that knows no `tail`, and send 5 bytes at a time."""

    def __init__(self, is_array=False):
        self.view = LiveJobView.model_construct(name="j", replicas=1, submitted_at=NOW, ended_at=NOW)
        self.change(array=SimpleNamespace(succeeded=0, failed=0) if is_array else None)
        self.attempts, self.texts, self.files, self.asked = [], {}, {}, Counter()
        self.shown = bytearray()

    def add(self, text, job="j", node="up", state="ended", file=None, run=1):
        id = len(self.attempts) + 1
        outcome = "succeeded" if state == "ended" else None
        fields = {"id": id, "job": job, "node": node, "replica": 0, "state": state, "outcome": outcome, "run": run}
        self.attempts.append(AllocationView.model_construct(**fields))
        self.texts[id], self.files[id] = text, file and str(file)

    def change(self, **fields):
        self.view = self.view.model_copy(update=fields)

    def output(self, **options):
        return JobOutput(self, "j", lambda _attempt, _stream, data: self.shown.extend(data), **options)

    async def job(self, name):
        self.asked["job"] += 1
        return self.view

    async def nodes(self):
        return [SimpleNamespace(name=name, simulated=False) for name in ("up", "down")]

    async def history(self, job, current, after):
        self.asked["rows"] += len(self.attempts[after:])
        return self.attempts[after:]

    async def output_files(self, attempts):
        files = ((it.id, self.files[it.id]) for it in attempts)
        return [OutputFiles(allocation=id, stdout=file, stderr=file) for id, file in files if file]

    async def logs(self, attempt, stream, offset, tail):
        self.asked["logs"] += 1
        if attempt.node != "up":
            raise UnavailableError("no connection")
        if tail is not None:
            raise BadInputError("unknown field 'tail'")
        if (text := self.texts[attempt.id]) is None:
            return LogsReply(data=b"", complete=False)
        text = text * (stream == "stdout")
        return LogsReply(data=text[offset : offset + 5], complete=attempt.state == "ended" and offset + 5 >= len(text))


@pytest.mark.parametrize(
    ("lines", "shown"), [(0, b""), (1, b"four"), (3, b"two\nthree\nfour"), (9, b"one\ntwo\nthree\nfour")]
)
async def test_the_tail_works_with_an_older_agent(lines, shown):
    cluster = Cluster()
    cluster.add(b"one\ntwo\n")
    cluster.add(b"three\nfour")
    await cluster.output(tail=lines).so_far()
    assert cluster.shown == shown


async def test_a_shared_file_replaces_all_who_wrote_it_so_that_nothing_comes_twice(tmp_path):
    (file := tmp_path / "out").write_text("a\nb\n")
    cluster = Cluster()
    cluster.add(b"a\n", file=file)
    cluster.add(b"b\n", node="down", file=file)
    await cluster.output().so_far()
    assert cluster.shown == b"a\nb\n"


async def test_output_that_the_node_has_dropped_comes_from_the_file(tmp_path, capsys):
    (file := tmp_path / "out").write_text("a\n")
    cluster = Cluster(is_array=True)
    cluster.add(None, job="j.0", file=file)
    cluster.add(None, job="j.1", file="/dev/zero")
    await cluster.output().so_far()
    assert cluster.shown == b"a\n"
    assert "/dev/zero, which cannot be read on this machine: it is not a regular file" in capsys.readouterr().err


async def test_an_array_is_shown_by_index_with_two_requests_for_each_short_job(capsys):
    cluster = Cluster(is_array=True)
    for index in reversed(range(100)):
        cluster.add(b"%d\n" % index, job=f"j.{index}")
    await cluster.output(marks=True).so_far()
    assert cluster.shown.split() == [b"%d" % index for index in range(100)]
    assert capsys.readouterr().err.splitlines()[7] == "--- j.7, attempt 1 on up (succeeded) ---"
    assert cluster.asked == {"job": 1, "rows": 100, "logs": 201}


async def test_following_a_large_array_asks_little_in_each_poll_and_misses_nothing():
    cluster = Cluster(is_array=True)
    cluster.change(ended_at=None)
    for index in range(3000):
        cluster.add(b"%d\n" % index, job=f"j.{index}", state="running" if index >= 2500 else "ended")
    polls = []

    def watch(job, attempts):
        polls.append(cluster.asked.copy())
        cluster.asked.clear()
        if len(polls) == 4:
            cluster.attempts = [it.model_copy(update={"state": "ended"}) for it in cluster.attempts]
            cluster.change(ended_at=NOW)

    await cluster.output().follow(watch)
    assert sorted(map(int, cluster.shown.split())) == list(range(3000))
    assert all(it["job"] == 1 and it["rows"] <= 500 and it["logs"] <= 3 * 32 for it in polls[1:4])


async def test_a_follower_keeps_to_its_run_even_if_the_next_begins_between_two_polls():
    cluster = Cluster()
    cluster.change(ended_at=None, run=2)
    cluster.add(b"before\n")
    cluster.add(b"mine\n", run=2)

    def rerun(job, attempts):
        assert [it.id for it in attempts] == [2]
        cluster.change(run=3)
        cluster.add(b"after\n", run=3, state="running")

    ended = await cluster.output().follow(rerun)
    assert (cluster.shown, ended.state, ended.run) == (b"mine\n", "succeeded", 2)
