"""OLD NAME of `sources.kai.prometheus`."""

from apportion_audit.sources.kai.prometheus import PrometheusClient as Server

__all__ = ["Server"]
