# OLD NAME: delete this module.
import sys

import apportion_ops.servers.programs

sys.modules[__name__] = apportion_ops.servers.programs
