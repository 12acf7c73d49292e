"""Slow libraries stay out of the processes that do not use them."""

import subprocess
import sys

import pytest

ENGINE = {"apportion_engine", "numpy"}
SERVICE_LIBRARIES = {"faststream", "pydantic_settings"}


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("apportion_agent.service, apportion_registry.service, apportion_ops.launcher", ENGINE),
        (
            "apportion_cli.main, apportion_ops.supervisor, apportion_ops.issuing",
            ENGINE | SERVICE_LIBRARIES,
        ),
        ("apportion_runtime.clock", SERVICE_LIBRARIES),
    ],
    ids=["the agent and the registry", "everyday commands", "the clock"],
)
def test_what_is_not_loaded(modules, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not unwanted.intersection(loaded.split())
