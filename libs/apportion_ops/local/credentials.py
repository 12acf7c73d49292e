# OLD NAME: delete this module.
import sys

import apportion_ops.auth.credentials

sys.modules[__name__] = apportion_ops.auth.credentials
