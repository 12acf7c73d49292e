"""An old path, until the tests that import it have moved to `apportion_ops.servers.programs`."""

import sys

import apportion_ops.servers.programs

sys.modules[__name__] = apportion_ops.servers.programs
