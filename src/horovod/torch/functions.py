"""Alias of `roundel.torch.functions`."""

from roundel.torch.functions import *
