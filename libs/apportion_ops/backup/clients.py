"""An old path."""

from apportion_ops.backup.pg_tools import PgTools as Clients

__all__ = ["Clients"]
