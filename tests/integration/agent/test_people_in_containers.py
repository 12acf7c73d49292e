"""Personal jobs with an image: with a mock of the engine, and with real ones in infra/vm."""

import json
import os
import subprocess

import pytest

from apportion_protocol.node_messages import OutputFile, Report
from tests.support.registry_rig import launch
from tests.support.waiting import eventually

IMAGE = os.environ.get("APPORTION_TEST_IMAGE")
SUCCESS = Report(1, "exited", 0, by_itself=True)

# The image is the folder `image`, and is there once `pulled` is. `run` prints its arguments and notes its variables.
ENGINE = r"""#!/bin/sh
cd {folder}
case $1 in
    image) [ -e pulled ] && cat record;;
    pull) [ $2 != missing ] && touch pulled;;
    cp) file=image${{2#*:}}; [ -e $file -o -L $file ] && tar -c -C ${{file%/*}} ${{file##*/}};;
    run) env >variables; printf '%s\0' "$@";;
esac
"""
RECORD = {"Id": "sha256:ab", "Config": {"Entrypoint": ["entry"], "Cmd": ["default"], "WorkingDir": "/app"}}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "image/etc").mkdir(parents=True)
    (tmp_path / "record").write_text(json.dumps([RECORD]))
    (tmp_path / "docker").write_text(ENGINE.format(folder=tmp_path))
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    return tmp_path


@pytest.fixture
def mocked_with(alice, work_dir, engine, node_with):
    return lambda **given: node_with(container_engine="docker", work_dir=str(work_dir), user=None, **given)


async def arguments_of(node, *command, **terms):
    assert await node.run(*command, image="busybox:1", **terms) == SUCCESS
    return node.output().split("\0")[:-1]


async def test_the_output_file_of_a_container_is_written_on_the_node_by_the_account(mocked_with, alice, work_dir):
    node, (own, closed) = mocked_with(), (alice.home / "container.out", work_dir / "closed.out")
    await arguments_of(node, account=alice.name, output_files=[OutputFile(str(own), ["stdout"])])
    assert (own.read_text(), own.stat().st_uid) == (node.output(), alice.uid)
    files = [OutputFile(str(closed), ["stdout"])]
    end = await node.run(number=2, image="busybox:1", account=alice.name, output_files=files)
    assert end.message == f"cannot write its output to '{closed}' as the user {alice.name}: Permission denied"


async def test_the_engine_is_given_the_account_and_its_home_but_not_the_workdir(mocked_with, alice, engine):
    env = {"TEXT": "a\nsecret", "SSH_KEY": "b\nsecret", "LD_PRELOAD": "/secret.so"}
    arguments = await arguments_of(mocked_with(), "train", account=alice.name, workdir="/shared/x", env=env)
    [group] = set(os.getgrouplist(alice.name, alice.gid)) - {alice.gid}
    assert {f"--user={alice.uid}:{alice.gid}", f"--group-add={group}", "--workdir=/"} < set(arguments)
    assert {f"--volume={alice.home}:{alice.home}", f"--env=HOME={alice.home}"} < set(arguments)
    assert [it for it in arguments if it.startswith("--user=")] == [f"--user={alice.uid}:{alice.gid}"]
    assert (arguments[-6:-4], arguments[-3:]) == (["sha256:ab", "-c"], ["/shared/x", "entry", "train"])
    assert "secret" not in "".join(arguments)
    assert not {line.partition("=")[0] for line in (engine / "variables").read_text().splitlines()} & env.keys()


@pytest.mark.parametrize(("workdir", "status", "output"), [("/usr", 0, "/usr|a\n$b|0|$x y"), ("/no/such", 126, "")])
async def test_the_images_shell_enters_the_workdir_and_restores_the_variables(
    mocked_with, alice, engine, workdir, status, output
):
    (engine / "record").write_text("[{}]")
    command = "sh", "-c", 'printf %s "$PWD|$TEXT|$(env | grep -c APPORTION_VALUE)|$0"', "$x y"
    node = mocked_with()
    arguments = await arguments_of(node, *command, account=alice.name, workdir=workdir, env={"TEXT": "a\n$b"})
    shell = ["/bin/sh", *arguments[arguments.index("-c") :]]
    done = subprocess.run(shell, env=node.data_dir.attempt(1).spec.env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, "cannot work in" in done.stderr) == (status, output, bool(status))


async def test_a_home_within_a_mount_is_not_mounted_again(mocked_with, alice):
    arguments = await arguments_of(mocked_with(mounts=[str(alice.home.parent)]), account=alice.name)
    assert f"--volume={alice.home}:{alice.home}" not in arguments
    assert arguments[-3:] == ["/app", "entry", "default"]


@pytest.mark.parametrize(
    ("mounts", "workdir", "needs"), [([], "/x", False), (["/usr"], "/", False), (["/usr"], "/x", True)]
)
async def test_a_queues_job_needs_a_shell_only_if_its_workdir_could_be_the_nodes(mocked_with, mounts, workdir, needs):
    arguments = await arguments_of(mocked_with(mounts=mounts), "train", is_kept_apart=True, workdir=workdir)
    assert ("--entrypoint=/bin/sh" in arguments, arguments[-2:] == ["sha256:ab", "train"]) == (needs, not needs)


async def test_what_the_engine_must_not_be_given_is_refused(mocked_with, alice, engine, work_dir):
    node, numbers = mocked_with(), iter(range(1, 9))

    async def refusal(image="busybox:1", account=alice.name):
        report = await node.run("true", image=image, account=account, number=next(numbers))
        assert not (engine / "variables").exists()
        return report.exit_code, report.message

    assert await refusal("missing") == (125, None)
    assert await refusal(account="root") == (
        126,
        "cannot run as 'root': it has uid 0, and no personal job runs as root",
    )
    assert "names the node's files" in (await refusal("oci-archive:/home/bob/image.tar"))[1]
    [group] = set(os.getgrouplist(alice.name, alice.gid)) - {alice.gid}
    (engine / "image/etc/group").write_text(f"root:x:0:\n {group}:x:0:\n")
    assert await refusal() == (126, f"cannot give it its groups: the image has a group named {group}")
    (engine / "image/etc/group").rename(engine / "image/groups")
    (engine / "image/etc/group").symlink_to("../groups")
    assert "cannot be read" in (await refusal())[1]
    assert not list(work_dir.iterdir())


@pytest.fixture(params=["docker", "podman"])
def real(request, bob, work_dir, node_with, monkeypatch):
    """Its containers see bob's home."""
    if not IMAGE:
        pytest.skip("needs Docker and Podman, and an image named in APPORTION_TEST_IMAGE; see infra/vm")
    monkeypatch.delenv("DOCKER_HOST")
    return node_with(container_engine=request.param, work_dir=str(work_dir), user=None, mounts=[str(bob.home)])


async def test_a_container_runs_as_the_account_with_its_groups_and_home_and_is_measured(real, alice, work_dir):
    script = 'id -un; id -Gn; echo $HOME $PWD "$TEXT"; touch result /tmp/x; '
    script += "x=$(yes | head -c 8000000); until [ -e done ]; do sleep 1; done; rm done"
    terms = {"account": alice.name, "workdir": str(alice.home), "env": {"TEXT": "a\n$b"}}
    real.driver.start(1, launch("sh", "-c", script, image=IMAGE, **terms))
    await eventually(lambda: (it := real.driver.measure(1)) and it.cpu_ms > 10 and it.peak_memory > 8e6, 300)
    assert real.output().split() == [alice.name, alice.name, *alice.groups, str(alice.home), str(alice.home), "a", "$b"]
    (alice.home / "done").touch()
    assert await real.end() == SUCCESS
    assert ((alice.home / "result").stat().st_uid, list(work_dir.iterdir())) == (alice.uid, [])


@pytest.mark.parametrize("is_personal", [True, False])
async def test_a_container_neither_enters_nor_creates_a_workdir_as_root(real, alice, bob, is_personal):
    bob.run("mkdir", "-p", "-m", "755", "open", check=True)
    terms = {"image": IMAGE, "is_kept_apart": True, "account": alice.name if is_personal else None}
    for number, name in enumerate(("open", "new"), 1):
        report = await real.run("true", workdir=f"{bob.home}/{name}", number=number, **terms)
        said = real.log("stderr", number=number).data
        assert (report.exit_code, b"cannot work in" in said) == (126, True), said
    assert not (bob.home / "new").exists()
