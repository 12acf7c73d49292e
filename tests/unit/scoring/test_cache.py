"""Numba's cache, for an install that cannot be written. A file in the place of a folder stops root too."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import apportion_engine

REPORT = """
from apportion_engine import warm_up
from apportion_engine.scoring import cpu, prices
from apportion_engine.sieve import entries
warm_up("cpu")
stats = [entry.stats for entry in (cpu._load, cpu._fill, cpu._place, prices._settle_prices, entries.sift_fitting)]
print(cpu.__file__, sum(len(each.cache_hits) for each in stats), sum(len(each.cache_misses) for each in stats))
"""


@pytest.fixture
def warm_up_with_home(tmp_path):
    """Warms a read-only copy up in a new process, and returns how many entries it loaded and how many it compiled."""
    package = tmp_path / "site" / "apportion_engine"
    shutil.copytree(Path(apportion_engine.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in ("scoring", "sieve"):
        (package / folder / "__pycache__").touch()

    def warm_up(home):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
        command = [sys.executable, "-c", REPORT]
        done = subprocess.run(command, cwd=package.parent, env=kept | {"HOME": str(home)}, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        source, loaded, compiled = done.stdout.decode().rsplit(maxsplit=2)
        assert Path(source).samefile(package / "scoring" / "cpu.py")
        return int(loaded), int(compiled)

    return warm_up


def test_the_second_start_loads_from_the_users_cache(warm_up_with_home, tmp_path):
    (home := tmp_path / "home").mkdir()
    assert warm_up_with_home(home) == (0, 5)
    assert warm_up_with_home(home) == (5, 0)


def test_with_nowhere_to_write_the_kernels_are_compiled(warm_up_with_home, tmp_path):
    (home := tmp_path / "home").touch()
    assert warm_up_with_home(home) == (0, 5)
