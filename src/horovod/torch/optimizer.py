"""Alias of `roundel.torch.optimizer`."""

from roundel.torch.optimizer import *
