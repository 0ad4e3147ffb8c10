"""The two ways from a compiled program to the engine: the XLA bridge, and a call back to Python."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from roundel.core import xla
from roundel.jax import _compat, _device

# JAX keeps a GPU's handler until it starts that back end, if it ever does.
for _platform, _handler in xla.HANDLERS.items():
    jax.ffi.register_ffi_target(xla.TARGET, jax.ffi.pycapsule(_handler), platform=_platform)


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
    by_callback = mlir.lower_fun(on_accelerator)

    def by_bridge(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
        return _compat.lower_custom_call(ctx, xla.TARGET, operands, attributes(**params))

    def on_gpu(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        return (by_bridge if bridge_works(platform) else by_callback)(ctx, *operands, **params)

    mlir.register_lowering(primitive, by_bridge, platform="cpu")
    for platform in ("cuda", "rocm"):
        mlir.register_lowering(primitive, partial(on_gpu, platform), platform, cacheable=False)
    mlir.register_lowering(primitive, by_callback, cacheable=False)


@cache
def bridge_works(platform: str) -> bool:
    """Tries it once, since it rests on JAX's plugin and on the driver."""

    def echo(array: jax.Array) -> Any:
        token = jax.lax.create_token()
        types = [jax.typeof(array.T), jax.typeof(token)]
        call = jax.ffi.ffi_call(xla.TARGET, types, has_side_effect=True)
        return call(array.T, token, kind="echo")[0]

    def attempt() -> bool:
        sent = jax.device_put(xla.SAMPLE, _device.likeliest(platform))
        return np.array_equal(jax.device_get(jax.jit(echo)(sent)), xla.SAMPLE.T)

    try:
        # Another thread is outside whatever this one is tracing.
        with ThreadPoolExecutor(1) as pool:
            if pool.submit(attempt).result():
                return True
        problem = "it gave a wrong result"
    except Exception as error:
        problem = str(error)
    warnings.warn(
        f"Roundel's XLA handler failed its test on {platform}, so compiled operations will go "
        f"through a Python callback: {problem}",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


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
    if others := set(ctx.platforms or ctx.module_context.platforms) - _compat.CALLBACK_PLATFORMS:
        raise NotImplementedError(
            f"JAX's compiled programs can't reach Roundel on {', '.join(sorted(others))}. Call the "
            "operation outside jit: reduce the gradients between two compiled functions, or pass "
            "jit_compile=False to Keras."
        )
    return _compat.lower_callback(ctx, function, operands)


_host_call = ordered_primitive("roundel_host_call", lambda *_, function, result_types: result_types)
mlir.register_lowering(_host_call, _lower_host_call, cacheable=False)
