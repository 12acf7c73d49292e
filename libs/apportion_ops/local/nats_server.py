"""An old path, until the tests that import it have moved to `apportion_ops.servers.nats_server`."""

import sys

import apportion_ops.servers.nats_server

sys.modules[__name__] = apportion_ops.servers.nats_server
