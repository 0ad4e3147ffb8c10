"""The host's arithmetic (csrc/kernels/loops.h), on a device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from roundel.core.reduction import Average, Max, Min, Product, Sum
from roundel.core.transports.torch_group._compat import c10d

_INTEGERS = {torch.uint8, torch.int8, torch.int32, torch.int64}
_NARROW = {torch.float16, torch.bfloat16}
_WIDE = {torch.float32, torch.float64}


def matches_host(dtype: torch.dtype, op: int, is_scaled: bool, device_type: str) -> bool:
    """Whether every back end can reduce this as the host does."""
    if dtype in _INTEGERS:
        # Scaling needs float64, which not every XPU has.
        lacks_precision = device_type == "xpu" and (is_scaled or op == Average)
        return op in (Average, Sum, Min, Max, Product) and not lacks_precision
    # In NCCL's Min and Max, a NaN may lose.
    if dtype in _WIDE:
        return op in (Average, Sum, Product)
    return dtype in _NARROW and op in (Average, Sum)


def summed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _NARROW else dtype


@dataclass(frozen=True)
class Reduction:
    """Its methods change `values`, which have the dtype in which their tensors are summed."""

    op: int
    prescale: float
    postscale: float
    size: int

    @property
    def backend_op(self) -> object:
        name = {Min: "MIN", Max: "MAX", Product: "PRODUCT"}.get(self.op, "SUM")
        return getattr(c10d.ReduceOp, name)

    def fill_with_identity(self, values: Tensor) -> None:
        if self.op in (Min, Max):
            limits = torch.iinfo(values.dtype)
            values.fill_(limits.max if self.op == Min else limits.min)
        else:
            values.fill_(int(self.op == Product))

    def before(self, values: Tensor, dtype: torch.dtype) -> None:
        _scale(values, self.prescale)
        if self.prescale != 1 and values.dtype != dtype:
            values.copy_(values.to(dtype))

    def after(self, values: Tensor) -> None:
        _scale(values, self.postscale / (self.size if self.op == Average else 1))


def _scale(values: Tensor, factor: float) -> None:
    if factor == 1:
        return
    if values.is_floating_point():
        values.mul_(factor)
        return
    limits = torch.iinfo(values.dtype)
    product = values.double().mul_(factor)
    values.copy_(product.clamp(limits.min, float(limits.max)))  # The conversion truncates.
    # The largest int64 is no float64.
    values.masked_fill_(product >= float(limits.max), limits.max)
