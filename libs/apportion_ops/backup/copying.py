# OLD NAME: delete this module.
import sys

import apportion_ops.backup.operations

sys.modules[__name__] = apportion_ops.backup.operations
