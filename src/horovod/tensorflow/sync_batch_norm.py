"""Alias of `roundel.tensorflow.sync_batch_norm`."""

from roundel.tensorflow.sync_batch_norm import *
