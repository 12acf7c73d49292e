import os

import pytest

from apportion.errors import BadInputError
from apportion_agent.drivers.accounts import job_account
from apportion_agent.drivers.host import Host
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.settings import read_settings
from tests.support.agent_runner import settings
from tests.support.registry_rig import launch


def test_a_flag_wins_over_the_file_entry_by_entry(tmp_path):
    text = "Class: a\nlabels: {rack: r1, row: 7}\nresources: {CPU: 75 %, memory: 1Gi, disk: }\nmounts: [/a]\n"
    text += "shared_cpu: {cores: 2, overcommit: 4}\n"
    (tmp_path / "agent.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = {"labels": {"rack": "r2"}, "resources": {"memory": "50%"}, "shared_cpu": {"cores": "1"}, "name": None}
    settings = read_settings(str(tmp_path / "agent.yaml"), flags | {"mounts": ("/b",)})
    assert (settings.node_class, settings.labels, settings.mounts) == ("a", {"rack": "r2", "row": "7"}, ["/a", "/b"])
    assert settings.resources == {"cpu": (75_000, True), "memory": (50_000, True)}
    assert (settings.shared_cpu.cores.value, settings.shared_cpu.overcommit) == (1000, 4)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--cpu 120%", "more than the machine has"),
        ("--memory 500m", "500Mi"),
        ("--gpu 1.5", "whole number"),
        ("--shared-cpu 0.5", "whole threads"),
        ("--cpu 1 --resource cpu=2", "twice"),
        ("--work-dir here", "full path"),
        ("--address a;b", "host name"),
        ("--container-engine lxc", "podman"),
        ("--config /no/such.yaml", "/no/such.yaml: cannot be read"),
    ],
)
@pytest.mark.parametrize("command", ["agent", "up"])
def test_bad_settings_are_refused_before_anything_starts(call, home, command, line, problem):
    assert problem in call(command, *line.split(), status=2).err
    assert not list(home.iterdir())


def test_an_unknown_user_is_refused():
    with pytest.raises(BadInputError, match="no user 'no-such-user'"):
        job_account("no-such-user")


@pytest.mark.skipif(os.geteuid(), reason="only root can run jobs as another user")
async def test_a_work_folder_that_jobs_cannot_enter_is_refused(machine_with):
    with pytest.raises(BadInputError, match="nobody, who cannot enter"):
        machine_with(user="nobody")


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent can run jobs as different users")
@pytest.mark.parametrize(
    ("given", "is_kept_apart", "user"),
    [
        ({"user": None}, False, "nobody"),
        ({"user": None}, True, "queue-queue"),
        ({"user": "daemon"}, True, "daemon"),
        ({"user": "nobody", "users": {"queue": "daemon"}}, False, "daemon"),
    ],
)
def test_whom_a_job_runs_as(tmp_path, given, is_kept_apart, user):
    host = Host(settings(address="here", **given), Gpus([]))
    spec = host.spec(1, "mark", tmp_path, launch("true", is_kept_apart=is_kept_apart), None)
    assert spec.env["USER"] == user
    assert (spec.account[0] > 65_535) == (user == "queue-queue")
