"""How checkpoints store PyTorch's values. Every name and layout here is part of the format."""

from typing import Any

import torch

from roundel.elastic._arrays import Raw
from roundel.elastic._values import Form, exactly, listed

_ACCELERATORS = ("cuda", "xpu")


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"PyTorch has no dtype {name!r}")
    return dtype


def _split_dense(tensor: torch.Tensor) -> Raw:
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # With one element or none, any stride counts as contiguous.
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return Raw(_dtype_name(tensor.dtype), tuple(tensor.shape), data)


def _join_dense(raw: Raw) -> torch.Tensor:
    data = torch.from_numpy(raw.data) if raw.data.size else torch.empty(0, dtype=torch.uint8)
    if raw.dtype.startswith(("qint", "quint")):
        raise ValueError("a quantized tensor can't be made from bytes")
    return data.view(_dtype(raw.dtype)).reshape(raw.shape)


def _split(tensor: torch.Tensor) -> Any:
    layouts = (torch.strided, torch.sparse_coo)
    if tensor.layout not in layouts or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return None
    device = tensor.device.type
    if device in _ACCELERATORS:  # The snapshot was copied on another thread's stream.
        getattr(torch, device).synchronize(tensor.device)
    parts = {"device": device, "requires_grad": tensor.requires_grad}
    tensor = tensor.detach()
    if tensor.is_sparse:
        # As it is, for to coalesce would change the order of later sums.
        return parts | {
            "indices": _split_dense(tensor._indices()),
            "values": _split_dense(tensor._values()),
            "shape": list(tensor.shape),
            "coalesced": tensor.is_coalesced(),
        }
    # Fused optimizers need their state in the memory format of its parameter.
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return parts | {"values": _split_dense(tensor), "order": order}


def _join(parts: dict[str, Any]) -> torch.Tensor:
    tensor = _join_dense(parts["values"])
    if "indices" in parts:
        indices, shape = _join_dense(parts["indices"]), listed(parts["shape"])
        tensor = torch.sparse_coo_tensor(indices, tensor, shape, check_invariants=True)
        tensor = tensor.coalesce() if parts["coalesced"] else tensor
    else:
        order = listed(parts["order"])
        back = [order.index(axis) for axis in range(tensor.dim())]
        tensor = tensor.permute(order).contiguous().permute(back)
    module = getattr(torch, parts["device"], None) if parts["device"] in _ACCELERATORS else None
    if module is not None and module.is_available():
        tensor = tensor.to(parts["device"])
    return tensor.detach().requires_grad_(parts["requires_grad"])


TORCH_FORMS = {
    "torch.tensor": Form(exactly(torch.Tensor), _split, _join),
    "torch.parameter": Form(
        exactly(torch.nn.Parameter),
        _split,
        lambda parts: torch.nn.Parameter(_join(parts), parts["requires_grad"]),
    ),
    "torch.size": Form(exactly(torch.Size), list, lambda sizes: torch.Size(listed(sizes))),
    "torch.dtype": Form(exactly(torch.dtype), _dtype_name, _dtype),
}
