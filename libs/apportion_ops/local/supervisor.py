# OLD NAME: delete this module.
import sys

from apportion_ops import supervisor

vars(supervisor)["Role"] = supervisor.Component
sys.modules[__name__] = supervisor
