"""Reading reservations, and checking them against a file's nodes and queues."""

from datetime import UTC, date, datetime, timedelta

import pytest

from apportion import clusterfile, mistakes, reservations
from apportion.cluster import Cluster, Reservation
from apportion.durations import parse_time
from apportion.errors import BadInputError
from apportion.model import build

NOW = datetime(2027, 1, 20, 8, tzinfo=UTC)
NODES = [{"name": f"gpu-0{n}", "labels": {"rack": f"r{n // 2}"}} for n in range(4)]


def reservation(name="r", start="1h", until="2h", **fields):
    return {"name": name, "from": start, "until": until} | (fields or {"nodes": ["gpu-00"]})


def cluster(*given):
    queues = [{"name": "vision"}, {"name": "far", "shard": "east"}]
    return build(Cluster, shards=[{"name": "east"}], queues=queues, nodes=NODES, reservations=given)


def checked(*given):
    return reservations.of_cluster(cluster(*given), int(NOW.timestamp()) * 1000)


@pytest.mark.parametrize(
    "written",
    [NOW, "2027-01-20T08:00:00Z", "2027-01-20t09:00+01:00", "2027-1-20 3:00:00.0004 -5", "2027-01-20 13:30:00+0530"],
)
def test_a_time_is_read_as_rfc_3339_or_yaml_writes_it(written):
    assert parse_time(written) == NOW


@pytest.mark.parametrize(("written", "seconds"), [("now", 0), (0, 0), (90, 90), ("6h", 21_600), ("1-0:00:30", 86_430)])
def test_a_length_stays_a_length(written, seconds):
    assert parse_time(written) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("2027-01-20T08:00:00", "ambiguous, since it has no time zone; write 2027-01-20T08:00:00Z"),
        (NOW.replace(tzinfo=None), "ambiguous, since it has no time zone"),
        ("2027-01-20", "ambiguous, since it has no time of day"),
        (date(2027, 1, 20), "ambiguous, since it has no time of day"),
        *((it, "could be a time or a length") for it in (1_800_000_000, 1.8e9, "20270120", "08:00", "2027-01")),
        *((f"{it}:00Z", "not a time that exists") for it in ("2027-02-30T08:00", "2027-01-20T25:00")),
        *((it, "not a time that exists") for it in ("0001-01-01T00:00+01:00", "2027-01-20T08:00+99")),
        *((it, "cannot read") for it in ("tomorrow", "-1h", "", True, [1], "99999d")),
    ],
)
def test_a_doubtful_time_is_refused(written, cause):
    with pytest.raises(BadInputError, match=f"from: .*{cause}"):
        build(Reservation, **reservation(start=written))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([reservation(start="6h", until="4h")], r"until \(4h\) is not after from \(6h\); both count from now"),
        ([reservation(start=NOW, until=NOW)], "is not after from"),
        ([reservation(start="2027-01-21T08:00:00Z", until="4h")], r"until \(2027-01-20T12:00:00Z\) is not after"),
        ([reservation(queues=["vision"])], "has no nodes"),
        ([reservation(nodes=["gpu-00"], require={"rack": "r0"})], "has both nodes and require"),
        ([reservation(nodes=["gpu00"])], "unknown node 'gpu00'; did you mean 'gpu-00'"),
        ([reservation(nodes=["gpu-00"], queues=["visoin"])], "unknown queue 'visoin'; did you mean 'vision'"),
        ([reservation(), reservation()], "duplicate name 'r'"),
        (
            [
                reservation("a", "0s", "9h"),
                reservation("b", nodes=["gpu-03"]),
                reservation("c", require={"rack": "r0"}),
            ],
            "'c': overlaps 'a' on gpu-00, from 2027-01-20T09:00:00Z until 2027-01-20T10:00:00Z",
        ),
        ([reservation(f"r{n}", n, n + 1) for n in range(1001)], "1,001 reservations; the maximum is 1,000"),
        ([reservation(f"r{n}", n, n + 1, nodes=["gpu-00"] * 10_000) for n in range(11)], "the maximum is 100,000"),
    ],
)
def test_a_mistake_is_refused(given, cause):
    with pytest.raises(BadInputError, match=cause):
        checked(*given)


def test_one_may_begin_as_another_ends_and_lengths_become_times():
    first, second = checked(reservation("a", "now", "1h"), reservation("b", "2027-01-20T09:00:00Z", "2h"))
    assert (first.start, first.until, second.until) == (NOW, second.start, NOW + timedelta(hours=2))


def test_one_that_is_over_is_ignored_with_a_warning_even_if_its_nodes_have_gone():
    old = reservation(start="2026-01-01T00:00:00Z", until=NOW, nodes=["gone"])
    assert checked(old) == []
    assert mistakes.in_cluster(cluster(old), NOW) == [
        "reservation 'r': it ended at 2027-01-20T08:00:00Z, so it is ignored"
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"require": {"rack": "r9"}}, "so it reserves nothing yet"),
        ({"require": {"rakc": "r1"}}, "did you mean 'rack'?"),
        ({"nodes": ["gpu-00"], "queues": ["vision", "far"]}, "queue 'far' is in shard 'east'"),
    ],
)
def test_one_that_can_have_no_effect_gets_a_warning(fields, cause):
    [warning] = mistakes.in_cluster(cluster(reservation(**fields)), NOW)
    assert cause in warning


def test_several_files_add_up_and_a_dump_reads_back(tmp_path):
    (one := tmp_path / "one.yaml").write_text(clusterfile.dump(cluster(reservation("a"))))
    (two := tmp_path / "two.yaml").write_text(
        "reservations: [{name: b, nodes: [gpu-01], from: 2027-01-20 09:00:00.25 +1, until: 7d}]"
    )
    joined = clusterfile.load(one, two)
    assert [it.start for it in joined.reservations] == [timedelta(hours=1), NOW + timedelta(milliseconds=250)]
    one.write_text(clusterfile.dump(joined))
    assert clusterfile.load(one) == joined
