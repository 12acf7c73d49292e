"""Reservations in the ledger: applied, listed, deleted, stored, and handed to every shard."""

import json

import pytest

from apportion import mistakes, reservations
from apportion.callers import Caller
from apportion.cluster import Cluster
from apportion.errors import ForbiddenError, NotFoundError
from apportion.messages import Action, ActionsQuery, Apply, HistoryQuery, Query
from apportion.views import AllocationView, NodeView, ReservationView, moment
from apportion_ledger.machine.commands import Edits

HOUR_MS = 3_600_000


def reservation(name="r", start="1h", until="2h", **fields):
    return {"name": name, "from": start, "until": until} | (fields or {"nodes": ["n0"]})


def edits(**sections):
    return Edits.of(Apply.model_validate(sections))


def known_to_shards(rig):
    return {shard: [it.name for it in state.reservations.reservations] for shard, state in rig.followers.items()}


async def listed(rig):
    return await rig.query("reservations", ReservationView, Query())


@pytest.fixture(autouse=True)
async def two_nodes(rig):
    nodes = [rig.node(f"n{n}", resources={"gpu": 4}, labels={"rack": f"r{n}"}) for n in range(2)]
    await rig.batch(*nodes, rig.apply(queues=[{"name": "vision"}, {"name": "other"}]))


async def test_lengths_are_fixed_at_the_commit_and_it_goes_away_when_it_ends(rig):
    start = moment(rig.now_ms + HOUR_MS)
    await rig.batch(rig.apply(reservations=[reservation(require={"rack": "r1"}, queues=["vision"])]))
    rig.now_ms += 5000
    await rig.restart()
    [view] = await listed(rig)
    assert (view.state, view.start, view.nodes, view.queues) == ("upcoming", start, ["n1"], ["vision"])

    async def of_nodes():
        return [(it.reservation, it.next_reservation) for it in await rig.query("nodes", NodeView, Query())]

    assert await of_nodes() == [(None, None), (None, "r")]
    rig.now_ms += HOUR_MS
    await rig.batch()
    assert (await of_nodes(), known_to_shards(rig)) == ([(None, None), ("r", None)], {"default": ["r"]})
    rig.now_ms += HOUR_MS
    assert rig.ledger.next_due_ms <= rig.now_ms
    await rig.batch()
    assert (await listed(rig), known_to_shards(rig)) == ([], {"default": []})
    assert not await rig.connection.fetch("TABLE reservations")


async def test_an_edit_says_what_changed_and_is_in_the_actions(rig):
    first = reservation(start="2030-01-01T00:00:00Z", until="2030-01-02T00:00:00Z")
    second = first | {"from": "2030-01-01T07:00:00+01:00", "nodes": None, "require": {"rack": ["r0", "r1"]}}
    acts = [rig.apply(reservations=[it]) for it in (first, first, second)]
    [created], [unchanged], [updated], _ = await rig.batch(*acts, rig.delete(reservations=["r"]))
    assert (created.effect, unchanged.effect, updated.changed) == ("created", "unchanged", ["nodes", "require", "from"])
    assert [(it.old, it.new) for it in updated.values] == [
        ("[n0]", None),
        (None, "{rack: [r0, r1]}"),
        ("2030-01-01T00:00:00Z", "2030-01-01T06:00:00Z"),
    ]
    done = await rig.query("actions", Action, ActionsQuery(name="r"))
    assert [(it.kind, it.effect) for it in done] == [("reservation", it) for it in ("created", "updated", "deleted")]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (reservation("new", nodes=["n9"]), "unknown node 'n9'"),
        (reservation("new", nodes=["n1"], queues=["visoin"]), "did you mean 'vision'?"),
        (reservation("new", "now", "61m", require={"rack": "r0"}), "'new': overlaps 'r' on n0"),
        (reservation("r", "1970-01-01T00:00:00Z", "1970-01-01T00:01:00Z"), "is over, but would replace"),
    ],
)
async def test_a_refusal_changes_nothing_and_is_the_same_in_a_dry_run(rig, given, cause):
    await rig.batch(rig.apply(reservations=[reservation()]))
    before = await rig.snapshot()
    sections = {"queues": [{"name": "more"}], "reservations": [given]}
    refusals = await rig.batch(rig.apply(**sections), lambda: rig.ledger.commands.preview(edits(**sections), []))
    assert [cause in str(it) for it in refusals] == [True, True]
    assert not rig.ledger.builder.batch.has_rows
    assert await rig.snapshot() == before


async def test_a_file_may_be_applied_before_its_nodes_join_and_after_its_reservation_is_over(rig):
    old = reservation("old", "1970-01-01T00:00:00Z", "1970-01-01T00:01:00Z", nodes=["gone"])
    sections = {"reservations": [old, reservation(nodes=["later"])], "plannedNodes": [{"name": "later"}]}
    results, warnings = await rig.batch(
        rig.apply(**sections), lambda: rig.ledger.commands.warnings(edits(**sections), [])
    )
    assert [it.effect for it in results] == ["unchanged", "created"]
    assert warnings == ["reservation 'old': it ended at 1970-01-01T00:01:00Z, so it is ignored"]
    await rig.batch(rig.node("later", shard="east", resources={"gpu": 1}))
    assert [it.nodes for it in await listed(rig)] == [["later"]]
    assert known_to_shards(rig) == {"default": ["r"], "east": ["r"]}


async def test_a_queue_that_it_names_is_deleted_only_with_it(rig):
    await rig.batch(rig.apply(reservations=[reservation(nodes=["n0"], queues=["vision"])]))
    in_use, unknown = await rig.batch(rig.delete(queues=["vision"]), rig.delete(queues=["other"], reservations=["rr"]))
    assert "queue 'vision' is named by reservation 'r'" in str(in_use)
    assert isinstance(unknown, NotFoundError)
    await rig.batch(rig.delete(queues=["vision"], reservations=["r"]))
    await rig.restart()
    assert (list(rig.ledger.catalog.definitions.queues), await listed(rig)) == (["other"], [])


async def test_only_an_admin_changes_them(rig):
    commands, team = rig.ledger.commands, Caller("submitter", "team", ("vision",))
    await rig.batch(rig.apply(reservations=[reservation()]))
    refusals = await rig.batch(
        lambda: commands.apply(edits(reservations=[reservation(until="9h")]), [], team),
        lambda: commands.delete([], [], ["r"], team),
    )
    assert list(map(type, refusals)) == [ForbiddenError, ForbiddenError]


async def test_a_snapshot_can_be_planned_after_nodes_have_come_and_gone(rig):
    given = [reservation("a", require={"rack": "r0"}), reservation("b", require={"zone": "z"})]
    await rig.batch(rig.apply(reservations=[*given, reservation("c", nodes=["n1"])]))
    joined = [rig.node(name, labels={"zone": "z", "rack": rack}) for name, rack in (("both", "r0"), ("one", "r9"))]
    await rig.batch(*joined, rig.node("n1"))
    taken = json.loads(await rig.snapshot(warnings=True))
    assert [it.partition(",")[0] for it in taken.pop("warnings")] == [
        "reservation b is listed without both",
        "reservation c is left out",
    ]
    cluster = Cluster.model_validate(taken)
    assert [(it.name, it.nodes) for it in reservations.of_cluster(cluster, rig.now_ms)] == [("a", []), ("b", ["one"])]
    assert mistakes.in_cluster(cluster, moment(rig.now_ms)) == []


@pytest.mark.parametrize("is_away", [False, True], ids=["while the ledger runs", "while it is away"])
async def test_when_it_begins_only_others_work_is_stopped(rig, is_away):
    jobs = [{"name": it, "queue": it, "resources": {"gpu": 2}, "require": {"rack": "r0"}} for it in ("vision", "other")]
    await rig.batch(rig.apply(jobs=jobs))
    await rig.batch(rig.plan())
    await rig.batch(rig.apply(reservations=[reservation(nodes=["n0"], queues=["vision"])]))
    assert rig.ledger.next_due_ms <= rig.now_ms + HOUR_MS
    rig.now_ms += HOUR_MS
    if is_away:
        await rig.restart()
    await rig.batch()
    await rig.restart()
    await rig.batch()
    history = await rig.query("history", AllocationView, HistoryQuery())
    assert {it.job: (it.state, it.rule) for it in history} == {
        "vision": ("starting", None),
        "other": ("stopping", "reservation"),
    }
