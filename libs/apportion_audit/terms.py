"""OLD NAME of `fairness`, until its last importer has changed."""

from apportion_audit.fairness import *  # noqa: F403
