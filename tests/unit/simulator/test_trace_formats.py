"""Reading SWF and sacct's output, with what real files have in them."""

import gzip
import re

import pytest

from apportion.errors import BadInputError
from apportion_simulator.traces import reading, sacct
from apportion_simulator.traces.trace import Size
from tests.support.paths import ROOT

GIB = 1 << 30
ROW = {
    "JobID": "7",
    "JobName": "train",
    "Account": "vision",
    "Submit": "2026-01-05T08:00:00",
    "Start": "2026-01-05T08:10:00",
    "End": "2026-01-05T09:10:00",
    "Elapsed": "01:00:00",
    "Timelimit": "1-00:00:00",
    "State": "COMPLETED",
    "AllocTRES": "billing=8,cpu=8,gres/gpu=2,mem=64G,node=1",
}


def export(*changes):
    """A column that is changed to None is left out."""
    rows = [{key: value for key, value in (ROW | change).items() if value is not None} for change in changes]
    return "".join("|".join(line) + "\n" for line in (rows[0], *(row.values() for row in rows)))


@pytest.fixture
def read(tmp_path):
    def read(*contents, owner="account"):
        paths = [tmp_path / f"{index}.txt" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reading.read(list(map(str, paths)), owner)[1]

    return read


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, {"id": "7", "owner": "vision", "wait": 600, "run": 3600, "limit": 86_400, "is_running": False}),
        ({"Elapsed": None}, {"run": 3600}),
        ({"Elapsed": "59:30"}, {"run": 3570}),
        ({"Elapsed": None, "Timelimit": None, "ElapsedRaw": "90", "TimelimitRaw": "90"}, {"run": 90, "limit": 5400}),
        ({"Timelimit": "UNLIMITED"}, {"limit": None}),
        ({"Timelimit": "Partition_Limit"}, {"limit": None}),
        ({"Eligible": "2026-01-05T08:09:00"}, {"wait": 60}),
        ({"Eligible": "Unknown"}, {"wait": 600}),
        ({"Submit": "1767600000", "Start": "1767600030"}, {"arrival": 1767600000, "wait": 30}),
        ({"Submit": "2026-01-05T08:30:00"}, {"wait": 0}),
        ({"End": "Unknown", "State": "RUNNING"}, {"run": 3600, "is_running": True}),
        ({"State": "CANCELLED by 1001"}, {"run": 3600}),
        ({"JobID": "7_12"}, {"id": "7_12"}),
        ({"JobID": "7+1"}, {"id": "7+1"}),
        ({"JobName": "a|b||c"}, {"title": "a|b||c", "owner": "vision"}),
        ({"Constraints": "a100|h100"}, {"title": "train", "owner": "vision"}),
        ({"JobName": "JobID"}, {"title": "JobID"}),
    ],
)
def test_a_line_of_sacct(read, change, expected):
    (job,) = read(export(change)).jobs
    assert {field: getattr(job, field) for field in expected} == expected


@pytest.mark.parametrize(
    ("change", "size"),
    [
        ({}, Size(2, 8, 64 * GIB, 1)),
        ({"AllocTRES": "gres/gpu:a100=4,gres/gpu=4,gres/gpumem=80G,node=2"}, Size(4, 0, 0, 2, "a100")),
        ({"AllocTRES": "gres/gpu:a100=1,gres/gpu:v100=2"}, Size(3, 0, 0, 1)),
        ({"AllocTRES": "gres/gpu:a100=1", "ReqTRES": "gres/gpu=1"}, Size(1, 0, 0, 1)),
        ({"AllocTRES": None, "ReqTRES": "cpu=2K,mem=1.50T,node=16"}, Size(0, 2048, 1536 * GIB, 16)),
        ({"AllocTRES": "cpu=1,mem=1024"}, Size(0, 1, GIB, 1)),
        ({"AllocTRES": None, "NCPUS": "8", "NNodes": "2", "ReqMem": "2Gc"}, Size(0, 8, 16 * GIB, 2)),
        ({"AllocTRES": None, "NCPUS": "8", "NNodes": "2", "ReqMem": "2Gn"}, Size(0, 8, 4 * GIB, 2)),
        ({"AllocTRES": "cpu=1", "ReqMem": "0?"}, Size(0, 1, 0, 1)),
    ],
)
def test_a_jobs_size(read, change, size):
    assert [job.size for job in read(export(change)).jobs] == [size]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"JobID": "7.batch", "Timelimit": ""}, "step"),
        ({"JobID": "7_1.0"}, "step"),
        ({"JobID": "8_[1-9%2]", "Start": "Unknown", "State": "PENDING"}, "neverStarted"),
        ({"Start": "None", "State": "CANCELLED by 0"}, "neverStarted"),
        ({"Elapsed": "00:00:00", "State": "CANCELLED+", "AllocTRES": ""}, "neverStarted"),
        ({}, "repeated"),
        ({"Start": "Ystday 12:14"}, "unreadable"),
        ({"Start": "9999-01-01T00:00:00"}, "unreadable"),
        ({"Elapsed": "9" * 5000}, "unreadable"),
        ({"AllocTRES": "gres/gpu=many"}, "unreadable"),
        ({"JobName": "x" * 70_000}, "unreadable"),
    ],
)
def test_a_line_of_sacct_that_is_skipped(read, change, why):
    trace = read(export({}, change))
    assert (len(trace.jobs), trace.skipped) == (1, {why: 1})


def test_a_job_that_still_runs_has_run_until_the_last_time_in_the_file(read):
    trace = read(export({"Elapsed": None}, {"Elapsed": None, "JobID": "8", "End": "Unknown"}))
    assert [job.run for job in trace.jobs] == [3600, 3600]


def test_exports_that_overlap_keep_the_later_word_on_a_job(read):
    first, second = export({"Elapsed": "00:20:00", "State": "RUNNING"}), export({"JobName": None})
    for trace in (read(first, second), read(second + first)):
        assert [(job.run, job.is_running) for job in trace.jobs] == [(3600, False)]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "|\n"),
        lambda text: text.replace("JobID", "JOBID").replace("AllocTRES", "alloctres"),
        lambda text: "sacct: warning: something\n" + text,
        lambda text: "".join("|".join(line.split("|")[::-1]) + "\n" for line in text.splitlines()),
    ],
)
def test_however_it_was_saved(read, saved):
    assert read(saved(export({}))) == read(export({}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (export({"Submit": None, "Start": None}), "lacks sacct's columns Submit and Start"),
        (export({}).partition("\n")[2], "has no first line with the names"),
        ("JobID      JobName  State\n---------- -------- -----\n", "without '|' between the columns"),
    ],
)
def test_another_form_of_sacct_gets_the_command_to_run(read, content, cause):
    with pytest.raises(BadInputError, match=f"{re.escape(cause)}.*{sacct.COMMAND}"):
        read(content)


def test_the_manual_gives_the_same_command():
    assert sacct.COMMAND in (ROOT / "docs" / "simulate.md").read_text().replace("\\\n  ", "")


def test_input_past_a_limit_is_refused(read, monkeypatch):
    with pytest.raises(BadInputError, match="more than 1,000,000 lines"):
        read(export({}) + "\n" * 1_000_000)
    with pytest.raises(BadInputError, match="cannot be unpacked"):
        read(gzip.compress(export({}).encode())[:-20])
    monkeypatch.setattr(reading, "MAX_TRACE_BYTES", 1 << 20)
    with pytest.raises(BadInputError, match="larger than 1 MiB"):
        read(gzip.compress(b";" * (2 << 20)))


SWF = """; Version: 2.2
;   MaxNodes: 4
;   MaxProcs: 32 (of which 2 are spare)
; UnixStartTime: 1000

1 0 5 100.5 8 -1 -1 4 200 -1 1 3 2 -1 1 -1 -1 -1
1 0 5 50 8 -1 -1 4 200 -1 2 3 2 -1 1 -1 -1 -1
2 10 -1 60 -1 -1 -1 4 -1 -1 0 -1 -1 -1 -1 -1 -1 -1 ; failed
3 20 9 -1 -1 -1 -1 4 -1 -1 5 3 2 -1 1 -1 -1 -1
4 30 9 0 4 -1 -1 4 -1 -1 5 3 2 -1 1 -1 -1 -1
5 40 9 10 -1 -1 -1 -1 -1 -1 1 3 2 -1 1 -1 -1 -1
6 50 9 nan 1 -1 -1 -1 -1 -1 1 3 2 -1 1 -1 -1 -1
7 60 9
"""


def test_swf(read):
    trace = read(SWF)
    assert [job[:7] for job in trace.jobs] == [
        ("1", "group-2", 1000, 5, 100.5, 200, Size(8)),
        ("2", "", 1010, None, 60, None, Size(4)),
    ]
    assert (trace.processors, trace.nodes) == (32, 4)
    assert trace.skipped == {"partial": 1, "neverStarted": 2, "noResources": 1, "unreadable": 2}
    assert "2 unreadable lines (first: line 12, where a number is out of range)" in trace.skips()
    assert read(SWF.partition("\n\n")[2], owner="user").jobs[0].owner == "user-3"


def test_two_formats_are_not_mixed(read):
    with pytest.raises(BadInputError, match="one at a time"):
        read(SWF, export({}))
