# OLD NAME: delete this module.
from apportion_registry.directory import NodeDirectory

Roster = NodeDirectory
