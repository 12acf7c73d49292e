# OLD NAME: delete this module.
import sys

import apportion_ops.servers.ports

sys.modules[__name__] = apportion_ops.servers.ports
