"""PyTorch's process groups: Gloo for host memory, and NCCL, RCCL or XCCL for device tensors.

The groups and their stores are our own, so a script may use `torch.distributed` as it likes.
Only this file can be imported without loading PyTorch.
"""

import os
import sys
from typing import TYPE_CHECKING

from roundel.cluster.devices import visible_devices
from roundel.core.packages import find_package
from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings
from roundel.core.transports.base import DeviceTransport, HostTransport

if TYPE_CHECKING:
    from roundel.core.transports.torch_group.devices import Devices

# For the binding, while the world's routes have Route.TORCH.
latest_devices: "Devices | None" = None


def missing() -> str | None:
    """Why Gloo can't be used, if it can't."""
    if find_package("torch") is None:
        return "Gloo comes with PyTorch, which is not installed: pip install torch"
    return None


def connect(membership: Membership, settings: Settings) -> HostTransport:
    import torch.distributed

    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise RuntimeError(
            f"PyTorch {torch.__version__} on {membership.host} was built without Gloo. "
            "Install another build (pip install torch), or use MPI."
        )
    from roundel.core.transports.torch_group.gloo import Gloo

    return Gloo(membership, settings)


def offer(membership: Membership, settings: Settings) -> str | None:
    """Starts no driver, as scripts often set CUDA_VISIBLE_DEVICES or fork after `init`."""
    if settings.device_operations == "host" or "roundel.torch" not in sys.modules:
        return None
    from roundel.core.transports.torch_group import _compat

    accelerator = _compat.find_accelerator()
    return accelerator.library if accelerator and visible_devices(os.environ) else None


def connect_devices(membership: Membership, settings: Settings) -> DeviceTransport | None:
    from roundel.core.transports.torch_group import devices

    global latest_devices
    latest_devices = devices.connect(membership, settings)
    return latest_devices
