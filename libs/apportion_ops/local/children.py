"""An old path, until the tests that import it have moved to `apportion_ops.child_process`."""

import sys

import apportion_ops.child_process

sys.modules[__name__] = apportion_ops.child_process
