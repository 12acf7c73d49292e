"""The data of every release opens whole, and that of a later one is left alone."""

import json
import re
import subprocess
from importlib.resources import files

import pytest

from apportion_ledger.api.assignments import desired
from apportion_ops import launcher
from apportion_protocol.node_messages import Sync
from apportion_runtime import database
from tests.integration.stored import opening
from tests.integration.stored.make_fixture import FIXTURES, plain_dump
from tests.support.ledger_rig import Rig
from tests.support.up import APPORTION

RELEASES = pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda it: it.name)


def known_then(now, then):
    """Without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: known_then(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(known_then, now, then))
    return now


async def load(folder):
    """Returns the answers that the release gave."""
    await opening.load((folder / "database.sql").read_text(encoding="utf-8"))
    return json.loads((folder / "answers.json").read_bytes())


@RELEASES
async def test_a_release_s_data_gives_the_answers_that_it_gave_then(folder, database_url, nats_url):
    then = await load(folder)
    assert known_then(await opening.answers(then.pop("atMs")), then) == then
    async with database.connect("public") as connection:
        for schema, latest in launcher.schema_versions().items():
            assert await connection.fetchval(f"SELECT max(number) FROM {schema}.migrations") == latest


@RELEASES
async def test_a_release_s_live_jobs_carry_on(folder, database_url):
    then = await load(folder)
    live = [it for it in then["history"] if it["state"] in ("starting", "running", "stopping")]
    async with Rig.open() as rig:
        rig.now_ms = then["atMs"]
        await rig.restart()
        agents, told = {name: it.fact.agent for name, it in rig.ledger.fleet.nodes.items()}, {}
        for agent in set(agents.values()):
            nodes = (await desired(rig.ledger, rig.store, Sync(agent, None, []))).nodes
            told |= {it.allocation: it for assignments in nodes.values() for it in assignments}
        assert {id_: it.state for id_, it in told.items()} == {it["id"]: it["state"] for it in live}
        [launch] = [told[it["id"]].launch for it in live if it["job"] == "half-done"]
        [job] = [it for it in then["snapshot"]["jobs"] if it["name"] == "half-done"]
        assert (launch.command, launch.terms.env) == (job["command"], job["env"])

        ends = [rig.report(it["id"], "exited", 143 * (it["state"] == "stopping"), agents[it["node"]]) for it in live]
        await rig.batch(*ends)
        outcomes = dict(await rig.connection.fetch("SELECT name, outcome FROM jobs"))
        assert {outcomes[it] for it in ("gang", "slice", "pooled", "half-done", "not-yet")} == {"succeeded"}
        assert (outcomes["given-up"], outcomes["victim"], outcomes["claimant"]) == ("cancelled", None, None)
        [claimant] = [it for it in then["history"] if it["state"] == "reserved"]
        await rig.batch(rig.report(claimant["id"], "exited", 0, agents["slow"]))
        await rig.batch(rig.plan("east"))
        assert [it.job.name for it in rig.states["east"].nodes["slow"].allocations] == ["victim"]


async def test_stored_arrays_dependencies_and_pauses_still_hold(database_url):
    then = await load(FIXTURES / "ledger9-registry4")
    async with Rig.open() as rig:
        rig.now_ms = then["atMs"]
        await rig.restart()

        def free_to_start():
            jobs = [it for state in rig.states.values() for it in state.jobs.values()]
            return {it.name for it in jobs if not it.gate and it.name.startswith(("sweeping", "next-", "put-"))}

        assert free_to_start() == {"sweeping.1", "sweeping.3"}
        [first] = [it for it in then["history"] if it["job"] == "sweeping.1"]
        await rig.batch(rig.report(first["id"], "exited", 0, rig.ledger.fleet.nodes[first["node"]].fact.agent))
        assert free_to_start() == {"sweeping.3", "sweeping.5"}


@RELEASES
def test_a_fixture_names_no_folder_of_the_machine_that_made_it(folder):
    for file in folder.iterdir():
        assert not re.findall(r"/(?:tmp|var|home|root|usr|Users)/\S*", file.read_text(encoding="utf-8"))


@pytest.mark.parametrize("schema", ["ledger", "registry"])
async def test_a_database_from_a_newer_release_is_refused_and_left_as_it_is(schema, database_url, nats_url):
    known = launcher.schema_versions()[schema]
    async with database.lead(schema, files(f"apportion_{schema}") / "migrations") as connection:
        await connection.execute("INSERT INTO migrations VALUES ($1)", known + 1)
    before = plain_dump(database_url)
    done = subprocess.run([*APPORTION, "service", schema], capture_output=True, text=True, timeout=120)
    cause = f"from a newer release ({schema} is at version {known + 1}, and this release knows {known}); upgrade"
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert plain_dump(database_url) == before
