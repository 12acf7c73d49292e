"""What `usage` accepts, and how it writes its answer."""

import asyncio
import csv
import io
from datetime import UTC, datetime

import pytest

from apportion.client import Client
from apportion.messages import Usage
from apportion.views import UsageView
from apportion_cli.commands import usage as command
from apportion_reports import usage as reports

NOW = datetime(2027, 3, 1, tzinfo=UTC)


def row(gpu_hours=1, **keys):
    rest = dict.fromkeys(("cpu_hours", "lost_gpu_hours", "idle_gpu_hours", "measured_gpu_hours"), 0.25)
    return UsageView(**keys, gpu_hours=gpu_hours, **rest)


@pytest.mark.parametrize(
    ("options", "period"),
    [
        (["--month", "2026-12"], ["2026-12-01T00:00:00", "2027-01-01T00:00:00"]),
        (["--month", " 2028-2 "], ["2028-02-01T00:00:00", "2028-03-01T00:00:00"]),
        (["--since", "2027-1-5", "--until", "2027-01-05 08:30"], ["2027-01-05T00:00:00", "2027-01-05T08:30:00"]),
        (["--until", "2027-01-01T00:00+01:00", "--by", " User,CLASS,"], [None, "2026-12-31T23:00:00"]),
    ],
)
def test_dates_are_in_utc(call, monkeypatch, options, period):
    async def usage(_client, by, since, until, **_):
        asked.extend(it and it.isoformat().removesuffix("+00:00") for it in (since, until))
        return Usage(items=[], at=NOW)

    asked = []
    monkeypatch.setattr(Client, "usage", usage)
    monkeypatch.setattr(command, "ask", lambda request: asyncio.run(request(Client(None))))
    assert call("usage", *options).out.startswith("no usage")
    assert asked == period


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--month", "2027-13"], "write it like 2027-01"),
        (["--month", "2027-01", "--since", "7d"], "leave out --since and --until"),
        (["--since", "2027"], "cannot read '2027' as a date"),
        (["--since", "2027-02-30"], "not a time that exists"),
        (["--since", "2027-01-05", "--until", "2027-01-05"], "for one day give the next"),
        (["--by", "team"], "'user', 'queue' or 'class'"),
        (["--user", "a'; --"], "a name is made of"),
    ],
)
def test_bad_input_is_refused_before_the_cluster_is_asked(call, options, cause):
    assert cause in call("usage", *options, status=2).err


def test_the_table_has_the_largest_first_and_a_total():
    usage = Usage(items=[row(2, user="ann", gpu_class="h100"), row(1200.5, user="bob", gpu_class=None)], at=NOW)
    assert reports.lines(usage, ["user", "class"], None, None)[:4] == [
        "USER     CLASS   GPU HOURS  CPU HOURS  LOST HOURS  IDLE HOURS  MEASURED HOURS",
        "bob      (none)   1,200.50       0.25        0.25        0.25            0.25",
        "ann      h100         2.00       0.25        0.25        0.25            0.25",
        "(total)           1,202.50       0.50        0.50        0.50            0.50",
    ]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((it, f"'{it}") for it in ("=1+1", "+1", "-A1", "@SUM(A1)", '=HYPERLINK("x","y")', "\uff1d1")),
        *((it, it) for it in ("h100", 'a,"b"', "a-b=c")),
        ("x;=1+1", "x;'=1+1"),
    ],
)
def test_a_name_stays_text_in_a_spreadsheet(name, cell):
    header, line = csv.reader(io.StringIO(reports.as_csv(Usage(items=[row(gpu_class=name)], at=NOW), ["class"])))
    assert (header[:2], line[:2], len(line)) == (["class", "gpuHours"], [cell, "1.000000"], len(header))
