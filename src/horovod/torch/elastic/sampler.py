"""Alias of `roundel.torch.elastic.sampler`."""

from roundel.torch.elastic.sampler import *
