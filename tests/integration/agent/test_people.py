"""Personal jobs as plain processes, with real Unix accounts."""

import os
import pwd
import shutil
import time
from pathlib import Path

import pytest

from apportion_agent.drivers import attempt
from apportion_agent.shim import scratch
from apportion_agent.shim.person import obstacle
from apportion_protocol.node_messages import Report
from tests.support.registry_rig import launch, until
from tests.support.unix_accounts import SYSTEM_PYTHON

SUCCESS = Report(1, "exited", 0, by_itself=True)


@pytest.fixture
def node(work_dir, node_with):
    return node_with(work_dir=str(work_dir), user="daemon", users={"queue": "daemon"})


@pytest.fixture
def strict_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


async def test_a_job_runs_as_its_account_in_its_own_folder_and_environment(strict_umask, node, alice, work_dir):
    alice.run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", "venv", check=True)
    env = {"PATH": f"{alice.home}/venv/bin:{os.defpath}", "HOME": "/Users/al", "USER": "al", "SHELL": "/bin/zsh"}
    script = "id -un; id -Gn; echo $USER $LOGNAME $HOME $SHELL; python -c 'import sys; print(sys.prefix)'; "
    script += "echo saved >result; touch $TMPDIR/own >/dev/stdout"
    assert await node.run("sh", "-c", script, account=alice.name, env=env, workdir=str(alice.home)) == SUCCESS
    name, home = alice.name, str(alice.home)
    assert node.output().split() == [name, name, *alice.groups, name, name, home, "/bin/bash", f"{home}/venv"]
    result = (alice.home / "result").stat()
    assert (result.st_uid, result.st_gid, result.st_mode & 0o777) == (alice.uid, alice.gid, 0o644)
    assert not list(work_dir.iterdir())


async def test_an_account_whose_home_is_not_on_the_node_gets_the_scratch_folder(node, add_account):
    shutil.rmtree((carol := add_account("carol")).home)
    assert await node.run("sh", "-c", 'touch ~/x && [ "$HOME" = "$APPORTION_SCRATCH" ]', account=carol.name) == SUCCESS


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no-such-account", "its node knows no such account"),
        ("root", "it has uid 0, and no personal job runs as root"),
        ("daemon", "it is a system account, whose uid 1 is below its node's minUid of 1000"),
        ("nobody", "it is a system account, whose uid 65534 stands for nobody"),
        ("{uid}", "its node knows no such account"),
    ],
)
async def test_an_account_that_will_not_do_is_refused_with_its_cause(node, alice, work_dir, name, cause):
    name = name.format(uid=alice.uid)
    assert await node.run("echo", "ran", account=name) == Report(1, "exited", 126, f"cannot run as {name!r}: {cause}")
    assert (node.output(), cause in node.log("stderr").data.decode(), list(work_dir.iterdir())) == ("", True, [])


async def test_min_uid_lets_in_lower_accounts_but_never_root(alice, work_dir, node_with):
    node = node_with(work_dir=str(work_dir), min_uid=0)
    assert (await node.run("id", "-un", account="daemon"), node.output()) == (SUCCESS, "daemon\n")
    assert "uid 0" in (await node.run("true", account="root", number=2)).message


def test_an_agent_that_is_not_root_runs_only_its_own_account(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 2000)
    assert (obstacle(2000, 1000), "not root" in obstacle(2001, 1000)) == (None, True)


async def test_the_workdir_and_the_program_are_found_with_the_accounts_rights(node, alice, bob):
    bob.run("sh", "-c", "mkdir -m 755 open; cp /bin/true open/tool", check=True)
    cases = [
        ("true", {"workdir": str(bob.home)}, 126, "Permission denied"),
        ("true", {"workdir": f"{bob.home}/open"}, 126, "Permission denied"),
        ("true", {"workdir": f"{bob.home}/missing"}, 126, "Permission denied"),
        (f"{bob.home}/open/tool", {}, 126, "Permission denied"),
        ("tool", {"env": {"PATH": f"{bob.home}/open"}}, 127, "it is not on the PATH"),
    ]
    for number, (program, terms, status, cause) in enumerate(cases, 1):
        report = await node.run(program, account=alice.name, number=number, **terms)
        assert (report.exit_code, report.message.endswith(f"as the user {alice.name}: {cause}")) == (status, True)


async def test_a_job_can_read_nothing_of_anothers_and_nothing_of_the_agents(node, alice, bob, work_dir):
    script = "echo secret >file; echo $$ $PPID $PWD; exec sleep 600"
    job, shim, folder = await node.shell(script, account=bob.name, env={"TOKEN": "secret"})
    files = [f"/proc/{pid}/environ" for pid in (job, shim, os.getpid())] + [f"{folder}/file", f"/proc/{job}/fd/1"]
    script = f"for each in {' '.join(files)}; do test -r $each && echo $each; done; kill -0 {job} && echo kill; env"
    await node.run("sh", "-c", script, account=alice.name, number=2)
    assert all("=" in line and "secret" not in line for line in node.output(2).splitlines())
    assert node.data_dir.root.stat().st_mode & 0o777 == 0o700


async def test_a_jobs_variables_reach_only_its_own_program(node, alice):
    env = {"LD_PRELOAD": "/no/such.so", "PYTHONPATH": "/no/such"}
    [shim] = await node.shell("echo $PPID; exec sleep 600", account=alice.name, env=env)
    assert b"/no/such" not in Path(f"/proc/{shim}/environ").read_bytes()


async def test_the_scratch_folder_cannot_be_replaced_and_only_the_accounts_own_files_go_with_it(node, alice, bob):
    bob.run("sh", "-c", "head -c 2m /dev/zero >precious", check=True)
    script = f"mv $PWD $PWD.moved; ln -s {bob.home} link; mkdir -p shut/in; chmod 0 shut .; echo $PWD; exec sleep 600"
    [folder] = map(Path, await node.shell(script, account=alice.name, disk=1 << 20))
    assert scratch.size(str(folder)) < 1 << 20
    (folder / "bobs").mkdir()
    (folder / "bobs/file").touch()
    os.chown(folder / "bobs", bob.uid, bob.gid)
    node.driver.stop(1)
    assert await node.end() == Report(1, "exited", 143)
    assert ([it.name for it in folder.rglob("*")], (bob.home / "precious").exists()) == (["bobs", "file"], True)


async def test_what_a_killed_shim_leaves_of_a_personal_job_is_removed(node, alice, work_dir):
    [shim] = await node.shell("touch file; echo $PPID; exec sleep 600", account=alice.name)
    os.kill(int(shim), 9)
    assert ((await node.end()).event, list(work_dir.iterdir())) == ("lost", [])


@pytest.mark.parametrize("call", ["pwd.getpwnam", "os.stat", "os.chdir"], ids=["lookup", "home", "workdir"])
async def test_a_start_that_hangs_holds_up_nothing_and_obeys_the_lease(node, alice, monkeypatch, call):
    """In the shim, this call never returns if it is about alice."""
    hang = (
        f"import os, pwd, time; real = {call}; "
        f"{call} = lambda it, **how: time.sleep(600) if '{alice.name}' in str(it) else real(it, **how); "
        "import sys; sys.path.append(sys.argv[1]); import apportion_agent.shim.main as m; m._SLOW_START_S = 0; "
    )
    monkeypatch.setattr(attempt, "_START", hang + attempt._START)
    with monkeypatch.context() as patch:  # The agent itself must look up nobody.
        patch.delattr(pwd, "getpwnam")
        node.driver.start(1, launch("true", account=alice.name, workdir=str(alice.home)))
    await until(lambda: b"has not started yet" in node.log("stderr").data)
    assert (await node.run("true", number=2)).exit_code == 0
    node.driver.renew(time.clock_gettime(time.CLOCK_BOOTTIME))
    assert (await node.end()).event == "lost"
