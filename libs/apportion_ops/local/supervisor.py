"""An old path."""

from apportion_ops.supervisor import Component as Role
from apportion_ops.supervisor import Supervisor, services

__all__ = ["Role", "Supervisor", "services"]
