"""Streams into the jobs of a real node, over NATS but without the ledger. Engines are used as in test_containers."""

import asyncio
import os
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from apportion.errors import BadInputError, ForbiddenError, UnavailableError
from apportion.interactive import Process
from apportion.messages import Enter
from apportion.wire import channel, transport
from apportion.wire.channel import Channel
from apportion_agent.drivers import rendezvous, spec_builder
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_agent.shim.interactive import in_container
from apportion_agent.shim.spec import StartError
from apportion_agent.streams import ports, server
from apportion_agent.streams.server import StreamServer
from apportion_protocol.node_messages import Report
from apportion_protocol.stream_messages import Admission
from tests.support.agent_rig import alive
from tests.support.registry_rig import launch
from tests.support.waiting import eventually

IMAGE = os.environ.get("APPORTION_TEST_IMAGE")
# Its container runs until the test ends, and `exec` prints its arguments.
ENGINE = r"""#!/bin/sh
case "$1 $2 $3" in
    image*) echo '[{"Id": "sha256:ab"}]';;
    run*) echo up; exec sleep 600;;
    "container inspect apportion"*) echo '[{"State": {"Running": true, "Pid": 1}, "HostConfig": {}}]';;
    exec*) printf '%s\0' "$@";;
esac
"""
IDLE = "echo $$; exec sleep 600"


@pytest.fixture
async def enter(node_with, nats_server, monkeypatch):
    """`async with enter(node, "sh", tty=True) as process`, for its attempt 1."""
    monkeypatch.setenv("APPORTION_NATS_URL", nats_server.url)
    servers = {}
    async with AsyncExitStack() as stack:
        link = await stack.enter_async_context(transport.connected(nats_server.url))

        @asynccontextmanager
        async def enter(node, *command, user="ann", expires_s=None, **fields):
            if node not in servers:
                servers[node] = await stack.enter_async_context(StreamServer.running("node", node.data_dir.attempt))
            request = Enter(job="job", command=command, **fields)
            way = await servers[node].admit(Admission(allocation=1, user=user, expires_s=expires_s, request=request))
            async with Channel.open(link, way.send_to, way.receive_from, "the agent") as stream:
                await stream.greet()
                yield Process(stream, 1)

        yield enter


async def output_of(entering, stdin=None):
    async with entering as process:
        done = await process.communicate(stdin)
    assert done.exit_code == 0, done
    return done.stdout.decode()


async def until_shown(process, text):
    shown = b""
    while text not in shown:
        shown += (await process.read())[1]
    return shown


async def test_ports_differ_from_those_of_other_jobs_also_after_a_restart(node, monkeypatch):
    monkeypatch.setattr(rendezvous, "_NAMED_PORTS", range(27_990, 27_993))
    show = "echo $APPORTION_PORT_WEB $APPORTION_PORT_A_B; exec sleep 600"
    first = await node.shell(show, ports=["web", "a-b"], env={"APPORTION_PORT_WEB": "80"})
    node.restart()
    second = await node.shell(show, number=2, ports=["web"])
    assert sorted(first + second) == ["27990", "27991", "27992"]
    assert node.data_dir.attempt(1).spec.ports == {"web": int(first[0]), "a-b": int(first[1])}
    assert "ports 27990 to 27992 are all in use" in (await node.run("true", number=3, ports=["web"])).message


async def test_a_port_on_which_nothing_listens_says_so(node, enter, monkeypatch):
    monkeypatch.setattr(ports, "WAIT_FOR_SERVER_S", 0.2)
    await node.shell(IDLE, ports=["web"])
    with pytest.raises(UnavailableError, match=r"nothing in the job listens on its port web.*\$APPORTION_PORT_WEB"):
        await output_of(enter(node, port="web"))


async def test_a_shell_that_nobody_attaches_to_never_starts_and_is_stopped(node, monkeypatch, tmp_path):
    monkeypatch.setattr(spec_builder, "UNATTENDED_S", 0.2)
    end = await node.run("touch", str(tmp_path / "ran"), tty=True, stdin=True)
    assert end == Report(1, "exited", 129, "no client was attached to it for 0.2 s")
    assert not (tmp_path / "ran").exists()


async def test_a_shell_whose_client_falls_silent_is_stopped(node, enter, monkeypatch):
    monkeypatch.setattr(spec_builder, "UNATTENDED_S", 1.5)
    node.driver.start(1, launch("bash", "--norc", tty=True, stdin=True, grace_ms=600_000))
    async with enter(node) as process:
        await until_shown(process, b"bash-")
        with pytest.raises(BadInputError, match="someone else is attached"):
            await output_of(enter(node, user="lead"))
        monkeypatch.setattr(channel, "SILENCE_S", 0.5)
        process._channel._send_to = "nowhere"
        assert await asyncio.wait_for(node.end(), 60) == Report(
            1, "exited", 129, "no client was attached to it for 1.5 s"
        )


async def test_a_lost_client_is_no_end_of_the_input(node, enter):
    node.driver.start(1, launch("cat", stdin=True))
    async with enter(node) as process:
        await process.write(b"half")
        await until_shown(process, b"half")
    end = await node.end()
    assert (end.exit_code, end.message.startswith("its client was lost")) == (129, True)


async def test_a_program_under_a_shell_keeps_its_grace_period(node, enter):
    node.driver.start(1, launch("bash", "--norc", tty=True, stdin=True, grace_ms=600_000))
    async with enter(node) as process:
        await process.write(b"""sh -c 'trap "sleep 1.5; echo sa""ved; exit" TERM; echo u""p; sleep 600 & wait'\r""")
        await until_shown(process, b"up")
        node.driver.stop(1)
        assert b"saved" in (await asyncio.wait_for(process.communicate(), 60)).stdout


async def test_a_command_shares_the_job_s_private_files_and_its_memory_limit(node_with, enter, work_dir):
    if os.geteuid():
        pytest.skip("only root gives a job files of its own")
    node = node_with(user=None, work_dir=str(work_dir))
    await node.shell(f"echo mine > /dev/shm/note; {IDLE}", is_kept_apart=True, memory=64 << 20)
    assert (
        await output_of(enter(node, "sh", "-c", "cat /dev/shm/note; id -un; ls /proc/$$/fd"))
        == "mine\nqueue-queue\n0\n1\n2\n"
    )
    async with enter(node, "tail", "/dev/zero") as process:
        assert (await process.communicate()).exit_code == 137
    assert "exceeded its memory request" in (await node.end()).message


async def test_a_command_leaves_the_job_s_script_alone(node, enter):
    node.driver.start(1, launch(script="#!/bin/sh\necho $0; exec sleep 600\n"))
    script = Path((await eventually(node.output)).strip())
    written = script.stat().st_mtime_ns
    assert await output_of(enter(node, "printenv", "SLURM_JOB_NAME")) == "job\n"
    assert script.stat().st_mtime_ns == written


async def test_a_job_of_an_earlier_release_says_that_it_cannot_be_entered(node, enter):
    await node.shell(IDLE)
    node.data_dir.attempt(1).spec._replace(enter_command=()).save(str(node.data_dir.folder(1)))
    with pytest.raises(BadInputError, match="started by an earlier release"):
        await output_of(enter(node, "true"))


async def test_the_agent_bounds_each_caller_and_ends_an_expired_one_by_itself(node, enter, monkeypatch):
    monkeypatch.setattr(server, "MAX_COMMANDS_PER_CALLER", 1)
    await node.shell(IDLE)
    async with enter(node, "cat", stdin=True):
        with pytest.raises(UnavailableError, match="already has 1 commands open"):
            await output_of(enter(node, "true"))
        with pytest.raises(ForbiddenError, match="expired"):
            await output_of(enter(node, "sleep", "600", user="bob", expires_s=1))


async def test_without_cgroups_what_a_command_leaves_still_ends_with_the_job(node_with, enter, monkeypatch):
    monkeypatch.setattr(Cgroups, "layout", lambda *_: {})
    node = node_with()
    await node.shell(IDLE)
    left = await output_of(enter(node, "sh", "-c", "setsid env -i sleep 600 >/dev/null 2>&1 & echo $!"))
    assert alive(left)
    node.driver.stop(1)
    await node.end()
    assert not alive(left)


async def test_the_engine_is_asked_for_the_command_behind_the_job_s_own_shell(
    node_with, enter, alice, work_dir, tmp_path, monkeypatch
):
    (tmp_path / "docker").write_text(ENGINE)
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    node = node_with(container_engine="docker", work_dir=str(work_dir), user=None)
    await node.shell("", image="busybox:1", account=alice.name, workdir="/shared/x")
    arguments = (await output_of(enter(node, "--rm", "$x", stdin=True))).split("\0")[:-1]
    name = node.data_dir.attempt(1).spec.container[1]
    assert (arguments[2:6], arguments[7:]) == (["--interactive", name, "/bin/sh", "-c"], ["/shared/x", "--rm", "$x"])


@pytest.mark.parametrize("path", [".", "etc", "etc/group"])
def test_a_container_whose_job_could_rename_its_groups_is_not_entered(tmp_path, path):
    if os.geteuid():
        pytest.skip("only root gives a job its groups")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/group").touch(0o644)
    in_container.require_fixed_groups(str(tmp_path))
    (tmp_path / path).chmod(0o777)
    with pytest.raises(StartError, match="others than root can replace the image's /etc/group"):
        in_container.require_fixed_groups(str(tmp_path))


@pytest.fixture(params=["docker", "podman"])
def real(request, node_with, monkeypatch, work_dir):
    if not IMAGE:
        pytest.skip("needs Docker and Podman, and an image named in APPORTION_TEST_IMAGE; see infra/vm")
    monkeypatch.delenv("DOCKER_HOST")
    return node_with(container_engine=request.param, user=None, memlock="64Ki", work_dir=str(work_dir))


async def test_a_command_in_a_person_s_container_starts_as_the_job_did(real, enter, alice):
    status = 'grep -E "NoNewPrivs|Cpus_allowed:" /proc/$$/status'
    look = f"echo $(id -u) $(id -G) $PWD $TEXT $(readlink /proc/$$/ns/pid) $({status})"
    terms = {"image": IMAGE, "account": alice.name, "workdir": str(alice.home), "env": {"TEXT": "a\nb"}}
    own = await real.shell(f"{look}; exec sleep 600", **terms)
    assert (await output_of(enter(real, "sh", "-c", look))).split() == own
    data = os.urandom(1 << 20).hex()
    assert await output_of(enter(real, "cat", stdin=True), data.encode()) == data
    async with enter(real, "sh", stdin=True, tty=True, size={"rows": 30, "columns": 90}, term="vt100") as process:
        await process.write(b'until [ "$(stty size)" = "30 90" ]; do sleep 0.1; done; echo is $TERM; sleep 601\r')
        await until_shown(process, b"is vt100")
        await process.write(b"\x03")
        await until_shown(process, b"$ ")
        await process.write(b"exit 5\r")
        assert (await process.communicate()).exit_code == 5
    async with enter(real, "sh", "-c", "echo $$; exec sleep 602") as process:
        pid = (await process.read())[1].decode().strip()

    async def is_gone():
        return pid not in (await output_of(enter(real, "ls", "/proc"))).split()

    await eventually(is_gone)


async def test_a_shell_in_a_container_is_attached_to_and_stops_at_once(real, enter):
    real.driver.start(1, launch("sh", image=IMAGE, tty=True, stdin=True, grace_ms=600_000))
    async with enter(real) as process:
        await until_shown(process, b"$ ")
        await process.resize(41, 101)
        await process.write(b'until [ "$(stty size)" = "41 101" ]; do sleep 0.1; done; echo is $TERM\r')
        await until_shown(process, b"is xterm")
        real.driver.stop(1)
        await asyncio.wait_for(process.communicate(), 60)
    assert (await real.end()).event == "exited"
