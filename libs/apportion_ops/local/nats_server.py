# OLD NAME: delete this module.
import sys

import apportion_ops.servers.nats_server

sys.modules[__name__] = apportion_ops.servers.nats_server
