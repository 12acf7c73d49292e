"""A program that was written against a recorded release runs unchanged."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = sorted(Path(__file__).with_name("releases").glob("*/program.py"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda it: it.parent.name)
def test_an_old_program_runs(up, program):
    up.start("--scoring", "cpu", "--name", "real", "--config", up.agent_file())
    up.simulate([{"name": "sim", "shard": "sim", "resources": {"gpu": 4}}])
    environment = up.environment | {"APPORTION_NATS_URL": up.nats_url}
    done = subprocess.run([sys.executable, program], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
