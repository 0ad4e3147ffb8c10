"""The collective operations. They work eagerly, in tf.function and in graphs for a Session."""

import operator
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from roundel.core import basics
from roundel.core.basics import *  # noqa: F403
from roundel.core.compression import Compressor
from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet, global_process_set, id_of, registered, size_of
from roundel.core.reduction import Adasum, Average, check_adasum, checked_op, resolve_op
from roundel.tensorflow import _collective, _compat
from roundel.tensorflow._call import Call
from roundel.tensorflow._reduce import reduce_dense, reduce_mixed
from roundel.tensorflow._variables import overwrite_from_root
from roundel.tensorflow.compression import Compression

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += basics.__all__

_basics = SimpleNamespace(
    _get_process_set_ids_and_ranks=lambda: {id_: list(ranks) for id_, ranks in registered.items()}
)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Combines the members' tensors element by element; by default, into their mean.

    Of IndexedSlices it gathers the rows, and divides them for Average.
    """
    op = resolve_op(average, op)
    scale = prescale_factor, postscale_factor
    call = Call(Kind.ALLREDUCE, _id_for(op, process_set), name, ignore_name_scope, op, *scale)
    return reduce_mixed(call, [tensor], compression, device_dense, device_sparse)[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> Any:
    """Like `allreduce` on each tensor, as one operation. Shapes and dtypes may be mixed."""
    if len(tensors) == 0:
        return tensors
    op = resolve_op(average, op)
    scale = prescale_factor, postscale_factor
    call = Call(
        Kind.ALLREDUCE, _id_for(op, process_set), name, ignore_name_scope, op, *scale, grouped=True
    )
    return reduce_mixed(call, tensors, compression, device_dense, device_sparse)


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Concatenates the members' tensors in rank order. Their numbers of rows may differ."""
    call = Call(Kind.ALLGATHER, id_of(process_set), name, ignore_name_scope)
    return _collective.run(call, [tensor])[0]


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Like `allgather` on each tensor, as one operation."""
    call = Call(Kind.ALLGATHER, id_of(process_set), name, ignore_name_scope, grouped=True)
    return _collective.run(call, tensors)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's tensor. `root_rank` is a rank of the world, also within a process set."""
    root = operator.index(root_rank)
    call = Call(Kind.BROADCAST, id_of(process_set), name, ignore_name_scope, root_rank=root)
    return _collective.run(call, [tensor])[0]


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrites the variables with the root's, and returns their new values."""
    variables = list(variables)
    if len({_compat.is_resource_variable(_compat.tf_variable(each)) for each in variables}) > 1:
        raise ValueError(
            "broadcast_ takes resource variables or reference variables, not both at once. "
            "broadcast_variables takes any."
        )
    values, assignments = overwrite_from_root(variables, root_rank, name, process_set)
    if tf.executing_eagerly():
        return values
    with tf.control_dependencies(assignments):
        return [tf.identity(value) for value in values]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends the next `splits[j]` rows to member j, and returns what arrives, ordered by sender.

    With `splits` it also returns how many rows each member sent here. Without, shares are equal.
    """
    counts = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int32)
    call = Call(Kind.ALLTOALL, id_of(process_set), name, ignore_name_scope)
    output, received_splits = _collective.run(call, [tensor, counts])
    return output if splits is None else (output, received_splits)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Like `allreduce` with Average or Sum, but each member gets only its share of the rows."""
    scale = prescale_factor, postscale_factor
    call = Call(
        Kind.REDUCESCATTER, id_of(process_set), name, ignore_name_scope, checked_op(op), *scale
    )
    return reduce_dense(call, [tensor], compression, device_dense)[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """Like `reducescatter` on each tensor, as one operation."""
    call = Call(
        Kind.REDUCESCATTER,
        id_of(process_set),
        op=checked_op(op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        grouped=True,
    )
    return reduce_dense(call, tensors, compression, device_dense)


def join() -> Any:
    """Says that this rank has run out of data, and waits until all ranks have.

    Meanwhile it adds nothing to the others' allreduces. Gives the last rank to join, as an int32.
    """
    return _collective.join()


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set, read when the graph runs. -3 for an unknown id."""
    return _collective.query("size", process_set_id, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is in the set and 0 if not, read when the graph runs. -3 for an unknown id."""
    return _collective.query("included", process_set_id, name)


def rank_op(name: str | None = None) -> Any:
    """`rank()`, read when the graph runs."""
    return _collective.query("rank", name=name)


def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()`, read when the graph runs."""
    return _collective.query("local_rank", name=name)


def local_size_op(name: str | None = None) -> Any:
    """`local_size()`, read when the graph runs."""
    return _collective.query("local_size", name=name)


def _id_for(op: int, process_set: ProcessSet) -> int:
    """Unlike the other operations, allreduce checks its set at once, and raises ValueError."""
    size_of(process_set)
    if op == Adasum:
        check_adasum(process_set)
    return id_of(process_set)
