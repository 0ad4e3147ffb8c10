"""Collective operations on pytrees. All the leaves of a tree travel as one operation."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

import roundel.jax._transforms  # noqa: F401
from roundel.core import world
from roundel.core.buffers import dtype_code
from roundel.core.compression import Compressor, NoneCompressor, fp16_compressor
from roundel.core.errors import HorovodInternalError
from roundel.core.operations import Kind, origin
from roundel.core.process_set import ProcessSet, global_process_set, size_of
from roundel.core.reduction import Adasum, Average, Sum, check_adasum, checked_op
from roundel.jax._collective import Collective, member_index

Tree = TypeVar("Tree")

# Program order pairs up unnamed operations. They share one name, and not the engine's count of
# unnamed operations, which other bindings advance while JAX's programs are still in its queue.
_UNNAMED = "jax"


class Compression:
    """How `allreduce`, `reducescatter` and `DistributedOptimizer` send floating-point arrays."""

    none: Compressor = NoneCompressor
    fp16: Compressor = fp16_compressor(
        lambda array: jnp.issubdtype(array.dtype, jnp.floating), jnp.astype, jnp.float16
    )


def allreduce(
    tree: Tree,
    *,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Combines each leaf over the ranks, by default to their mean."""
    collective = _plan(Kind.ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    if op == Adasum:
        check_adasum(process_set)
    return _apply(collective, tree, compression)


def allgather(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Concatenates each leaf over the ranks, along its first axis. A scalar counts as one row.

    The ranks' row counts may differ, except in compiled code.
    """
    return _apply(_plan(Kind.ALLGATHER, name, process_set), tree)


def broadcast(
    tree: Tree,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns the root's values on every rank. `root_rank` is a rank of the world."""
    collective = _plan(Kind.BROADCAST, name, process_set)
    return _apply(replace(collective, root_rank=_checked_root(root_rank)), tree)


def broadcast_parameters(
    params: Tree, root_rank: int, *, process_set: ProcessSet = global_process_set
) -> Tree:
    """Returns the root's weights, optimizer state or both. Nothing changes in place."""
    collective = _plan(Kind.BROADCAST, "parameters", process_set)
    root_rank = _checked_root(root_rank)
    return _apply(replace(collective, root_rank=root_rank, sends_weights=True), params)


@overload
def alltoall(
    tree: Tree, splits: None = None, *, name: str | None = None, process_set: ProcessSet = ...
) -> Tree: ...
@overload
def alltoall(
    tree: Tree, splits: Iterable[Any], *, name: str | None = None, process_set: ProcessSet = ...
) -> tuple[Tree, jax.Array]: ...
def alltoall(
    tree: Tree,
    splits: Iterable[Any] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree | tuple[Tree, jax.Array]:
    """Sends each member an equal share of every leaf's rows, and returns the rows that arrive.

    Outside compiled code, `splits[j]` may give the number of rows for member j. The result is then
    a pair: the tree, and the number of rows from each member.
    """
    collective = _plan(Kind.ALLTOALL, name, process_set)
    if splits is None:
        return _apply(collective, tree)
    try:
        sent = _row_counts(splits, size_of(process_set))
        (received,) = collective([np.array(sent, np.int32)])
        received_splits = tuple(np.asarray(received).tolist())
    except (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError):
        raise ValueError(
            "alltoall with splits can't be compiled or mapped over its splits, because they set "
            "the result's shape. Call it outside jit, scan and cond, or pad the parts to one size "
            "and leave out splits."
        ) from None
    return _apply(replace(collective, splits=sent, received_splits=received_splits), tree), received


def reducescatter(
    tree: Tree,
    *,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Like `allreduce` with Average or Sum, but each member gets only its share of the rows.

    Rows that are left over go to the first members, one each.
    """
    collective = _plan(Kind.REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor)
    return _apply(collective, tree, compression)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every member of the set has called it. In compiled code, the program waits."""
    _plan(Kind.BARRIER, None, process_set)([])


def is_sparse(value: Any) -> bool:
    return type(value).__module__.startswith("jax.experimental.sparse")


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _plan(
    kind: Kind,
    name: str | None,
    process_set: ProcessSet,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Collective:
    world.require(HorovodInternalError)
    member_index(process_set)
    try:
        factors = float(prescale_factor), float(postscale_factor)
    except TypeError:
        raise ValueError(
            "prescale_factor and postscale_factor must be plain numbers. To scale by a traced "
            "value, multiply the arrays."
        ) from None
    called_from = "" if name else origin()
    return Collective(
        kind, str(name or _UNNAMED), process_set, checked_op(op), *factors, origin=called_from
    )


def _checked_root(root_rank: Any) -> int:
    try:
        root = operator.index(root_rank)
    except TypeError:
        root = -1
    if not 0 <= root < 2**31:
        raise ValueError(f"root_rank must be a rank, as a plain whole number, not {root_rank!r}.")
    return root


def _row_counts(splits: Any, size: int) -> tuple[int, ...]:
    counts = np.asarray(splits)
    if counts.shape != (size,) or counts.dtype.kind not in "iu" or counts.max() >= 2**31:
        raise ValueError(
            f"splits must be {size} whole numbers below 2**31, one per member, not {splits!r}."
        )
    return tuple(counts.tolist())


def _apply(collective: Collective, tree: Tree, compression: Compressor = Compression.none) -> Tree:
    # A sparse matrix is a pytree, and its indices must not be taken for values.
    entries, structure = jax.tree.flatten_with_path(tree, is_leaf=is_sparse)
    leaves = [leaf for _, leaf in entries]
    # An integer's gradient has the dtype float0, and holds nothing.
    arrays = {
        position: _as_array(collective.kind, path, leaf)
        for position, (path, leaf) in enumerate(entries)
        if getattr(leaf, "dtype", None) != jax.dtypes.float0
    }
    packed = [
        compression.compress(jax.random.key_data(array) if is_key(array) else array)
        for array in arrays.values()
    ]
    labels = tuple(_label(path) for n, (path, _) in enumerate(entries) if path and n in arrays)
    results = replace(collective, labels=labels)([sent for sent, _ in packed]) if packed else []
    for (position, array), (_, ctx), result in zip(arrays.items(), packed, results, strict=True):
        leaves[position] = (
            jax.random.wrap_key_data(result, impl=jax.random.key_impl(array))
            if is_key(array)
            else compression.decompress(result, ctx)
        )
    rebuilt: Tree = jax.tree.unflatten(structure, leaves)
    return rebuilt


def _label(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _as_array(kind: Kind, path: Any, leaf: Any) -> jax.Array:
    def refuse(problem: str) -> ValueError:
        place = f"the leaf {jax.tree_util.keystr(path)}" if path else "the value"
        return ValueError(f"{kind.name.lower()}: {place} {problem}")

    if is_sparse(leaf):
        raise refuse("is sparse. Convert it with todense().")
    try:
        array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
    except (TypeError, ValueError, OverflowError) as error:
        raise refuse(
            f"is a {type(leaf).__name__} that JAX can't hold. Leave it out of the tree, or send it "
            "with broadcast_object or allgather_object."
        ) from error
    if _was_truncated(leaf, array):
        raise refuse("has whole numbers beyond 32 bits. Turn on jax_enable_x64.")
    if not is_key(array):
        dtype_code(array.dtype.name)
    elif kind in (Kind.ALLREDUCE, Kind.REDUCESCATTER):
        raise refuse("is a random key, which can't be reduced.")
    if array.ndim == 0 and kind in (Kind.ALLTOALL, Kind.REDUCESCATTER):
        raise refuse("is a scalar, so it has no rows to share out.")
    return array.reshape(1) if array.ndim == 0 and kind is Kind.ALLGATHER else array


def _was_truncated(leaf: Any, array: jax.Array) -> bool:
    """JAX narrows NumPy's 64-bit integers without a word, which would spoil a large count."""
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "iu":
        return False
    return leaf.dtype != array.dtype and not np.array_equal(leaf, leaf.astype(array.dtype))
