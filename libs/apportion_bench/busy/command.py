"""The CPU time of an `apportion` command that reads a cluster file."""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apportion.errors import ApportionError
from apportion_bench.busy.workloads import File


@contextmanager
def written(file: File) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="apportion-") as folder:
        path = Path(folder, "cluster.json")
        path.write_text(json.dumps(file))
        yield path


def time_command(command: str, path: Path, *options: str) -> tuple[float, bytes]:
    """The CPU seconds of the whole process, and the JSON that it printed."""
    before_s = _cpu_of_children_s()
    arguments = [sys.executable, "-P", "-m", "apportion_cli", command, str(path), *options, "--output", "json"]
    done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ApportionError(f"`apportion {command}` ended with status {done.returncode}: {last_line}")
    return _cpu_of_children_s() - before_s, done.stdout


def _cpu_of_children_s() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
