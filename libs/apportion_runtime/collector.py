# OLD NAME: delete this module.
from apportion_runtime.gc_control import paused as paused
