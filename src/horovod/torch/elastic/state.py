"""Alias of `roundel.torch.elastic.state`."""

from roundel.torch.elastic.state import *
