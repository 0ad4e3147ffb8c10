"""The two ways from a compiled program to the engine: the XLA bridge, and a call back to Python."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from roundel import _native
from roundel.jax import _compat

_TARGET = "roundel"

jax.ffi.register_ffi_target(
    _TARGET, jax.ffi.pycapsule(ctypes.CDLL(_native.__file__).roundel_xla_handler), platform="cpu"
)


def ordered_primitive(name: str, result_types: Callable[..., Sequence[Any]]) -> Primitive:
    """A primitive that JAX never drops, merges or reorders. It has a list of results."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *types, **params: (result_types(*types, **params), {_compat.COMMUNICATION})
    )
    return primitive


def register_lowerings(
    primitive: Primitive,
    attributes: Callable[..., dict[str, Any]],
    on_accelerator: Callable[..., Sequence[Any]],
) -> None:
    """`attributes` are those of csrc/bridges/xla.h. `on_accelerator` is traced."""

    def on_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
        return _compat.lower_custom_call(ctx, _TARGET, operands, attributes(**params))

    mlir.register_lowering(primitive, on_cpu, platform="cpu")
    mlir.register_lowering(primitive, mlir.lower_fun(on_accelerator), cacheable=False)


def labels_attribute(labels: Sequence[str]) -> str:
    return "".join(label.replace("\0", " ") + "\0" for label in labels)


def on_host(
    function: Callable[..., Sequence[Any]], arrays: Sequence[Any], result_types: Sequence[Any]
) -> list[jax.Array]:
    """Has the compiled program call `function` with NumPy arrays, in order with the collectives."""
    return list(_host_call.bind(*arrays, function=function, result_types=tuple(result_types)))


def _lower_host_call(
    ctx: mlir.LoweringRuleContext, *operands: Any, function: Callable[..., Any], result_types: Any
) -> Sequence[Any]:
    return _compat.lower_callback(ctx, function, operands)


_host_call = ordered_primitive("roundel_host_call", lambda *_, function, result_types: result_types)
mlir.register_lowering(_host_call, _lower_host_call, cacheable=False)
