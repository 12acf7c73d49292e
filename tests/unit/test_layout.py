"""The rules for the repository's layout that import-linter cannot state."""

import subprocess
import sys
from collections import Counter

from tests.support.paths import ROOT

MAX_MODULES = 20


def test_no_folder_has_too_many_modules():
    modules = Counter(file.parent for top in ("libs", "services", "tests") for file in (ROOT / top).rglob("*.py"))
    assert len(modules) > 30
    assert {folder: count for folder, count in modules.items() if count > MAX_MODULES} == {}


def test_importing_the_engine_loads_no_kernels():
    code = "import sys, apportion_engine; print(sorted({'numba', 'cupy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
