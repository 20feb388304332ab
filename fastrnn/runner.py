"""The name that PyTorch's fastrnns gives to `fastrnn.runners`."""

import sys

from . import runners

sys.modules[__name__] = runners
