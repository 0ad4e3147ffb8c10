"""Alias of `roundel.tensorflow.elastic`."""

from roundel.tensorflow.elastic import *
