"""The services of docker-compose.yml, run together: as processes, or from the images if `infra/image` asks."""

import asyncio
import os
import re
from urllib.parse import urlsplit

import pytest

from apportion.errors import UnavailableError
from apportion.wire import transport
from apportion_engine import gpu_problem
from tests.e2e.deploy.stack import ImageStack, Stack
from tests.support.compose_file import OURS, SERVICES, mounts
from tests.support.paths import ROOT
from tests.support.waiting import wait_until

FROM_IMAGE = bool(os.environ.get("TEST_IMAGE"))
FOUR = "ledger", "registry", "placement", "preemption"


def command_from_manual(words):
    """The manual's command for the container `cli` that has these words, without the host's redirections."""
    commands = re.findall(r"-T cli (sh -c '.*')", (ROOT / "docs" / "deploy.md").read_text())
    return next(it for it in commands if words in it)


def of_profile(profile):
    return [name for name in OURS if SERVICES[name].get("profiles") == [profile]]


def wait_for_the_ledger(stack, name="ledger"):
    wait_until(lambda: "ledger: ready" in stack.log(name), 120)


@pytest.fixture(scope="module")
def stack():
    with ImageStack() if FROM_IMAGE else Stack() as stack:
        stack.start_servers()
        stack.start(*FOUR, "agent")
        stack.wait_until_healthy(*FOUR, "agent")
        wait_for_the_ledger(stack)
        stack.run("cli", "apportion apply -f -", input=b"queues: [{name: research}]")
        yield stack


def test_these_tests_start_every_service_of_ours():
    profiles = (name for profile in ("standby", "gpu", "demo", "credentials") for name in of_profile(profile))
    assert {"setup", "cli", "agent", *FOUR, *profiles} == set(OURS)


def test_a_job_is_placed_and_runs(stack):
    done = stack.run("cli", "apportion run --queue research -- sh -c 'echo $APPORTION_NODE $(id -u)'")
    node, user = done.stdout.split()
    assert node == b"local"
    assert int(user) != 0


def test_a_container_sees_no_secret_but_its_own(stack):
    def seen_by(name):
        folders = (stack.volume(source) for source, _, _ in mounts(name))
        files = (file for folder in folders if folder.is_dir() for file in folder.iterdir() if file.is_file())
        return {found for file in files for found in re.findall(r"\b[0-9a-f]{40}\b", file.read_text())}

    def password(volume, file="nats.url"):
        return urlsplit((stack.volume(volume) / file).read_text()).password

    database = password("admin", "database.url")
    assert seen_by("nats") == set()
    assert seen_by("postgres") == {database}
    assert len(seen_by("grafana") - seen_by("cli")) == len(seen_by("grafana")) == 1
    for name in (*FOUR, "agent"):
        assert seen_by(name) == {password(name), *[database] * (name in ("ledger", "registry"))}
    assert len({password(name) for name in (*FOUR, "agent", "admin", "simulator", "demo")}) == 8


def test_issuing_and_revoking_take_effect_at_once(stack):
    async def connect(url):
        async with transport.connected(url) as connection:
            return connection.caller.name

    issued = stack.run("cli", "apportion credential issue alice --role viewer")
    url = issued.stdout.decode().strip()
    assert not issued.stderr
    assert asyncio.run(connect(url)) == "alice"
    stack.run("cli", "apportion credential revoke alice")
    with pytest.raises(UnavailableError, match="revoked"):
        asyncio.run(connect(url))


def test_the_credentials_profile_serves_an_admin_outside_the_stack(stack, call, monkeypatch):
    stack.start("credentials")
    stack.wait_until_healthy("credentials")
    monkeypatch.setenv("APPORTION_NATS_URL", stack.json("credential issue ops --role admin")["url"])
    issued = call("credential", "issue", "wall", "--role", "viewer")
    assert not issued.err
    assert "a service's credential" in call("credential", "revoke", "ledger", status=2).err
    monkeypatch.setenv("APPORTION_NATS_URL", issued.out)
    assert "research" in call("get", "queues").out
    assert stack.stop("credentials") == 0


@pytest.mark.skipif(not FROM_IMAGE, reason="it tries the image's programs of Postgres: run infra/image")
def test_a_backup_leaves_through_a_pipe_and_comes_back_through_one(stack):
    backup = stack.run("cli", command_from_manual("apportion backup")).stdout
    for name in ("ledger", "registry"):
        assert stack.stop(name) == 0
    stack.run("cli", command_from_manual("apportion restore"), input=backup)
    stack.start("ledger", "registry")
    wait_for_the_ledger(stack)
    assert [it["name"] for it in stack.json("get queues")] == ["research"]


def test_the_gpu_profile_scores_on_a_gpu_or_says_why_not(stack):
    if gpu_problem():
        said = stack.run("placement-gpu", status=2).stderr.decode()
        assert "cannot score on a GPU" in said
        assert not FROM_IMAGE or "no usable CUDA device" in said
    else:
        stack.start("placement-gpu")
        wait_until(lambda: "scoring on the GPU" in stack.log("placement-gpu"), 120)
        assert stack.stop("placement-gpu") == 0


def test_standbys_are_healthy_and_take_over_the_demo(stack):
    stack.start(*of_profile("standby"), *of_profile("demo"))
    stack.wait_until_healthy(*of_profile("standby"), "demo-nodes")
    wait_until(lambda: "standing by" in stack.log("ledger-standby"))
    for name in FOUR:
        assert stack.stop(name) == 0
    wait_for_the_ledger(stack, "ledger-standby")
    stack.run("cli", "apportion run --queue research -- true")
    wait_until(lambda: any(it["queue"].startswith("demo") for it in stack.json("get jobs --state running")), 120)
    assert stack.stop("demo-load") == stack.stop("agent") == 0
    for name in (*FOUR, "agent"):  # Each sends its last metrics as it stops.
        wait_until(lambda name=name: stack.collector.points("apportion_up", service=name))
