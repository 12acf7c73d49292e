"""The line that an agent writes between two attempts in an output file, and by which `logs` finds them again."""

import re
from datetime import datetime

MARK = re.compile(
    rb"^(--- apportion: job \S+, replica \d+, starts on \S+ at \S+ \(allocation \d+\) ---\n)", re.MULTILINE
)


def file_mark(job: str, replica: int, node: str, allocation: int, time: datetime) -> str:
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"--- apportion: job {job}, replica {replica}, starts on {node} at {when}{end_of_mark(allocation)}"


def end_of_mark(allocation: int) -> str:
    return f" (allocation {allocation}) ---"
