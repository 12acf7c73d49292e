# OLD NAME: delete this module.
import sys

import apportion_ops.child_process

sys.modules[__name__] = apportion_ops.child_process
