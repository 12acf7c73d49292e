"""What `--fail-on` concludes from a report."""

from collections.abc import Collection

from apportion.errors import BadInputError
from apportion_audit.report import Report


def has_findings(report: Report, lists: Collection[str]) -> bool:
    """Whether any of these lists of the report has a finding. Raises BadInputError if none could have had one."""
    if any(getattr(report, name) for name in lists):
        return True
    obstacles = [_obstacle(report, name) for name in lists]
    if obstacles and all(obstacles):
        raise BadInputError(f"--fail-on: nothing could be checked, because {obstacles[0]}")
    return False


def _obstacle(report: Report, name: str) -> str | None:
    rows = report.queues
    if not rows:
        return "there are no queues"
    if all(it.allocated is None for it in rows):
        return "the input does not show how many GPUs the queues use; export them with their status"
    if name in ("idle", "idle_jobs"):
        is_unmeasured = any(it.allocated for it in rows) and not any(it.measured for it in rows)
        return "the utilisation of no GPU is known" if is_unmeasured else None
    if name == "pairs" and all(it.allocated is None for it in report.shards):
        return "the input does not show the tree of queues; add the Queue objects, with their status"
    if all((it.unused_quota if name == "unused" else it.starved) is None for it in rows):
        return "the input does not show what the queues ask for; add the Queue objects, with their status"
    return None
