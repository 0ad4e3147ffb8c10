"""PyTorch's process groups: Gloo for host memory, and NCCL, RCCL or XCCL for device tensors.

The groups and their stores are our own, so a script may use `torch.distributed` as it likes.
Only this file can be imported without loading PyTorch.
"""

import importlib.util

from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings
from roundel.core.transports.base import DeviceTransport, HostTransport


def missing() -> str | None:
    """Why Gloo can't be used, if it can't."""
    if importlib.util.find_spec("torch") is None:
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

    return Gloo(membership)


def offer(membership: Membership, settings: Settings) -> str | None:
    return None


def connect_devices(membership: Membership, settings: Settings) -> DeviceTransport | None:
    return None
