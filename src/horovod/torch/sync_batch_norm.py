"""Alias of `roundel.torch.sync_batch_norm`."""

from roundel.torch.sync_batch_norm import *
