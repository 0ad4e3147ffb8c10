"""The optax transformation that trains one model on all ranks."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from roundel.core.compression import Compressor
from roundel.core.divergence import WeightWatch
from roundel.core.gradients import check_passes, predivide_factors
from roundel.core.process_set import ProcessSet, global_process_set, has_peers
from roundel.core.reduction import Adasum, Average, checked_op
from roundel.jax._gradients import watch_weights
from roundel.jax._ops import Compression, allreduce

if TYPE_CHECKING:
    import optax

Update = Callable[..., tuple[Any, Any]]


class AccumulationState(NamedTuple):
    """The optimizer's state when `backward_passes_per_step` is above 1."""

    passes: jax.Array
    sums: Any
    inner_state: Any


def DistributedOptimizer(
    optimizer: "optax.GradientTransformation",
    *,
    name: str | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
) -> "optax.GradientTransformationExtraArgs":
    """Wraps an optax transformation so that it sees the gradients reduced over the ranks.

    With `backward_passes_per_step=k`, gradients add up locally, and only every k-th call reduces
    and updates; the others return zeros. With `op=Adasum`, each rank runs `optimizer` on its own
    gradients, and the updates are combined. `docs/jax.md` describes every argument.
    """
    # Keras on JAX uses this package without optax.
    import optax

    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        raise ValueError(
            f"optimizer must be an optax transformation, like optax.adam(1e-3), not {optimizer!r}."
        )
    check_passes(backward_passes_per_step)
    prescale_factor, postscale_factor = predivide_factors(checked_op(op), gradient_predivide_factor)
    inner = optax.with_extra_args_support(optimizer)
    watch = WeightWatch(process_set)
    reduce = partial(
        allreduce,
        name=name or "gradients",
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not has_peers(process_set):
            updates, state = inner.update(gradients, state, params, **extra)
            return updates, state
        if op == Adasum:
            updates, state = inner.update(gradients, state, params, **extra)
            updates = reduce(updates)
        else:
            updates, state = inner.update(reduce(gradients), state, params, **extra)
        if params is None:
            _watch_tree(watch, "updates", updates)
        else:
            _watch_tree(watch, "params", params)
        return updates, state

    if backward_passes_per_step == 1:
        return optax.GradientTransformationExtraArgs(inner.init, update)

    def init(params: Any) -> AccumulationState:
        return AccumulationState(jnp.zeros((), jnp.int32), _zeros(params), inner.init(params))

    return optax.GradientTransformationExtraArgs(
        init, _accumulating(update, backward_passes_per_step, average_aggregated_gradients)
    )


def _watch_tree(watch: WeightWatch, title: str, tree: Any) -> None:
    arrays = {
        title + jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if hasattr(leaf, "dtype") and leaf.dtype != jax.dtypes.float0
    }
    watch_weights(watch, list(arrays), list(arrays.values()))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _accumulating(update: Update, passes_per_step: int, average: bool) -> Update:
    """optax.MultiSteps won't do: it runs the inner update, and so would communicate, every time."""

    def accumulate(
        gradients: Any, state: AccumulationState, params: Any = None, **extra: Any
    ) -> tuple[Any, AccumulationState]:
        sums = jax.tree.map(jnp.add, state.sums, gradients)
        passes = state.passes + 1

        def step() -> tuple[Any, AccumulationState]:
            total = jax.tree.map(lambda each: each / passes_per_step, sums) if average else sums
            updates, inner_state = update(total, state.inner_state, params, **extra)
            return updates, AccumulationState(jnp.zeros_like(passes), _zeros(sums), inner_state)

        def wait() -> tuple[Any, AccumulationState]:
            # An update may promote dtypes, and both branches must agree on them.
            updates, stepped = jax.eval_shape(step)
            waiting = AccumulationState(passes, sums, state.inner_state)
            return _zeros(updates), jax.tree.map(_with_dtype_of, waiting, stepped)

        due = passes >= passes_per_step
        if isinstance(due, jax.core.Tracer):
            result: tuple[Any, AccumulationState] = jax.lax.cond(due, step, wait)
            return result
        # Called eagerly, cond would compile its branches anew each time.
        return step() if due else wait()

    return accumulate


def _with_dtype_of(value: Any, model: Any) -> Any:
    return value if jax.typeof(value).dtype == model.dtype else jnp.asarray(value, model.dtype)
