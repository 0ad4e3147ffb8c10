"""Collective operations on NumPy arrays, with no framework: `import roundel.numpy as hvd`."""

from roundel.core import basics as _basics
from roundel.core.basics import *  # noqa: F403
from roundel.core.handles import poll, synchronize
from roundel.core.objects import allgather_object, broadcast_object
from roundel.core.operations import barrier, join
from roundel.numpy import _ops
from roundel.numpy._ops import *  # noqa: F403

__all__ = ["allgather_object", "barrier", "broadcast_object", "join", "poll", "synchronize"]
__all__ += _basics.__all__
__all__ += _ops.__all__
