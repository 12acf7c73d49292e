# OLD NAME: delete this module.
from apportion_ops.backup.pg_tools import PgTools as Clients

__all__ = ["Clients"]
