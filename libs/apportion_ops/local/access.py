"""An old path, until the tests that import it have moved to `apportion_ops.servers.ports`."""

import sys

import apportion_ops.servers.ports

sys.modules[__name__] = apportion_ops.servers.ports
