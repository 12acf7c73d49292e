"""OLD NAME of `fairness`, until the ledger stops importing it."""

from apportion_audit.fairness import *  # noqa: F403
