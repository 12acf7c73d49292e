"""OLD NAME of `sources.kai`."""

from apportion_audit.sources.kai import series

__all__ = ["series"]
