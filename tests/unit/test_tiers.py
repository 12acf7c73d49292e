"""The layout of the tests themselves."""

import os
import re
import shutil
import subprocess
import sys

from tests.support.paths import ROOT

SAMPLE = """
import pytest

def test_nats(nats_url): pass
def test_postgres(database_url): pass
def test_up(up): pass
def test_cluster(cluster): pass

@pytest.mark.parametrize("cluster", ["a file"])
def test_a_parameter_may_have_the_name_of_a_server_fixture(cluster): pass
"""


def test_the_fast_tier_refuses_every_server_fixture(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    for tier in ("unit", "property"):
        (tmp_path / tier).mkdir()
        (tmp_path / tier / f"test_{tier}.py").write_text(SAMPLE)
    command = [sys.executable, "-m", "pytest", "-q", "-rN", f"--basetemp={tmp_path / 'temp'}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 passed, 8 errors" in output
    assert output.count("the fast tier has no servers") == 8


def suite_of(parts):
    """Such as ("unit", "engine") or ("chaos",), from the parts of a path below tests."""
    return tuple(parts[: 2 if parts[0] in ("unit", "integration", "e2e") else 1])


def test_no_suite_imports_another():
    crossings = [
        f"{file.relative_to(ROOT)} imports tests.{module}"
        for file in (ROOT / "tests").rglob("*.py")
        for module in re.findall(r"^ *(?:from|import) tests\.([\w.]+)", file.read_text(), re.MULTILINE)
        if suite_of(module.split(".")) not in (("support",), suite_of(file.relative_to(ROOT / "tests").parts))
    ]
    assert crossings == []
