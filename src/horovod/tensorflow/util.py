"""Alias of `roundel.tensorflow.util`."""

from roundel.tensorflow.util import _executing_eagerly as _executing_eagerly
