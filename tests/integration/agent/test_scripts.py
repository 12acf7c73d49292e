"""A job with a script, under the real shim."""

from apportion_ledger.api.agent_features import refusals
from apportion_protocol.node_messages import Assignment, Feature, Report, Sync
from tests.support.registry_rig import launch


async def test_a_person_runs_steps_although_the_agents_files_are_closed_to_them(node_with, work_dir, alice):
    node = node_with(work_dir=str(work_dir))
    script = "#!/bin/sh\nsrun id -un; scontrol show hostnames | wc -l; echo $1 ${RANK-none}; stat -c %U $0"
    end = await node.run("x.sh", "given", script=script, account=alice.name, workdir=str(alice.home))
    assert end == Report(1, "exited", 0, by_itself=True), node.log("stderr").data.decode()
    assert node.output().split() == [alice.name, "1", "given", "none", alice.name]
    assert not list(work_dir.iterdir())


async def test_a_script_fails_on_a_whole_node_that_is_smaller_than_it_asks_for(node_with):
    node = node_with()
    end = await node.run("x.sh", script="#!/bin/sh\necho ran", cpu=1000, env={"APPORTION_MIN_CPUS": "64"})
    assert (end.exit_code, node.output()) == (126, "")
    assert "asks for 64 CPUs on each node" in node.log("stderr").data.decode()


def test_an_older_agent_gets_no_replica_of_a_script():
    older = Sync("agent", features=[it for it in Feature if it != Feature.SCRIPTS])
    (end,) = refusals(older, {"n": [Assignment(1, "starting", launch("x.sh", script=""))]})
    assert end.message == "the agent of node n is too old to run a script; upgrade it"
