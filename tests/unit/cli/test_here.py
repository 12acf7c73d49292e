"""What `run` submits for a person, or with --here."""

import os
from types import SimpleNamespace

import pytest

from apportion.client import Client
from apportion_cli.commands.jobs import run

ANN, TEAM, BOSS = "submitter~ann~vision~+user=ann", "submitter~team~vision", "admin~boss~+user=boss"
SHELL = {"PATH": "/home/ann/venv/bin", "VIRTUAL_ENV": "/home/ann/venv", "LD_LIBRARY_PATH": "/opt", "SEED": " 7 "}
OF_THIS_SESSION = (
    "CUDA_VISIBLE_DEVICES TMPDIR HOME RANK MASTER_PORT PET_NNODES SLURM_PROCID SSH_AUTH_SOCK BASH_FUNC_f%%"
)


@pytest.fixture
def submitted(call, monkeypatch, tmp_path, home):
    """Runs `run` with this NATS user, and returns the job, or the error output if the status is not 0."""

    def submitted(user, line, *, queues=(("vision", None), ("speech", None)), status=0):
        jobs = []

        def ask(request):
            if request is Client.queues:
                return [SimpleNamespace(name=name, parent=parent) for name, parent in queues]
            return request(None)

        monkeypatch.setattr(run, "submit_one", lambda _client, job, replace: jobs.append(job))
        monkeypatch.setattr(run, "ask", ask)
        monkeypatch.setenv("APPORTION_NATS_URL", f"nats://{user}:s3cret@head")
        submitted.err = call("run", "-d", *line.split(), status=status).err
        return submitted.err if status else jobs[0]

    kept = {name: os.environ[name] for name in ("APPORTION_HOME", "XDG_CONFIG_HOME")}
    monkeypatch.setattr(os, "environ", kept | SHELL | dict.fromkeys(OF_THIS_SESSION.split(), "1"))
    monkeypatch.chdir(tmp_path)
    return submitted


def own_variables(job):
    return {name: value for name, value in job.env.items() if name not in ("XDG_CONFIG_HOME", "PYTEST_CURRENT_TEST")}


@pytest.mark.parametrize(("user", "line"), [(ANN, "true"), (TEAM, "--here true"), (BOSS, "-q vision true")])
def test_the_job_gets_this_folder_these_variables_and_the_only_queue(submitted, tmp_path, user, line):
    job = submitted(user, line)
    assert (job.queue, job.workdir, own_variables(job)) == ("vision", str(tmp_path), SHELL)
    assert "priority" not in job.model_fields_set
    assert not submitted.err


@pytest.mark.parametrize(
    ("user", "line"), [(TEAM, "-q vision true"), (ANN, "--no-here true"), (BOSS, "-q vision --user ann true")]
)
def test_otherwise_it_gets_neither(submitted, user, line):
    job = submitted(user, line)
    assert (job.queue, job.workdir, job.env) == ("vision", None, {})


def test_options_come_first(submitted):
    job = submitted(ANN, "-q other -w /data -e SEED=8 -e RANK --on-disconnect keep-running true")
    assert (job.queue, job.workdir, job.on_disconnect) == ("other", "/data", "keepRunning")
    assert own_variables(job) == SHELL | {"SEED": "8", "RANK": "1"}


def test_an_image_keeps_its_own_paths_and_its_own_command_its_folder(submitted, tmp_path):
    os.environ["NOTES"] = "two\nlines"
    job = submitted(ANN, "--image python:3.13 python")
    assert (job.workdir, own_variables(job)) == (str(tmp_path), {"SEED": " 7 "})
    assert "NOTES" in submitted.err
    assert submitted(ANN, "--image trainer").workdir is None


def test_a_value_that_no_job_can_have_is_left_out_with_a_warning(submitted):
    os.environ.update(LONG="x" * 100_001, LATIN="caf\udce9", NOTES="two\nlines")
    assert own_variables(submitted(ANN, "true")) == SHELL | {"NOTES": "two\nlines"}
    assert [line.split()[8] for line in submitted.err.splitlines()] == ["LONG,", "LATIN,"]
    os.environ.update({f"V{number}": "" for number in range(1000)})
    assert "or give --no-here" in submitted(ANN, "true", status=2)


def test_the_folder_is_named_as_the_shell_names_it(submitted, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    for named, expected in (tmp_path / "link", tmp_path / "link"), ("/", tmp_path), ("/gone", tmp_path):
        os.environ["PWD"] = str(named)
        assert submitted(ANN, "true").workdir == str(expected)


def test_a_parent_stands_for_its_only_leaf(submitted):
    tree = [("vision", None), ("detect", "vision"), ("small", "detect"), ("speech", None)]
    assert submitted(ANN, "true", queues=tree).queue == "small"
    assert "several: big, small" in submitted(ANN, "true", queues=[*tree, ("big", "detect")], status=2)
    assert "is for vision, but no such queue exists" in submitted(ANN, "true", queues=tree[3:], status=2)
    assert "Missing option '--queue'" in submitted(TEAM, "true", status=2)
