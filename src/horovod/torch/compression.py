"""Alias of `roundel.torch.compression`."""

from roundel.torch.compression import *
