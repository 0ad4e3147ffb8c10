"""Selecting this rank's accelerator."""

import torch

from roundel.core.device import device


def use_device() -> torch.device:
    """Makes this rank's GPU the current one and returns it. Without a GPU, returns the CPU."""
    for device_type in ("cuda", "xpu"):
        runtime = getattr(torch, device_type, None)
        if runtime is not None and runtime.is_available():
            chosen = torch.device(device_type, device() % runtime.device_count())
            runtime.set_device(chosen)
            return chosen
    return torch.device("cpu")
