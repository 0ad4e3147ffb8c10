"""Alias of `roundel.torch.elastic`."""

from horovod.torch.elastic import sampler, state
from roundel.torch.elastic import *
