"""Alias of `roundel.tensorflow.functions`."""

from roundel.tensorflow.functions import *
