"""An old path, until the tests that import it have moved."""

import sys

from apportion_ops import supervisor

vars(supervisor)["Role"] = supervisor.Component
sys.modules[__name__] = supervisor
