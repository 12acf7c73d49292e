"""An old path, until the tests that import it have moved to `apportion_ops.backup.operations`."""

import sys

import apportion_ops.backup.operations

sys.modules[__name__] = apportion_ops.backup.operations
