import torch

import roundel.torch
from roundel.keras._backends.base import Backend
from roundel.torch import _gradients


class TorchBackend(Backend):
    binding = roundel.torch
    gradients = _gradients
    array_ops = torch
