"""Alias of `roundel.tensorflow.compression`."""

from roundel.tensorflow.compression import *
