"""Sending variables and Python objects between ranks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from roundel.core import objects
from roundel.core.process_set import ProcessSet, global_process_set
from roundel.tensorflow._eager import with_tensorflow_errors
from roundel.tensorflow._variables import overwrite_from_root

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrites the variables with the root's. In a graph, returns the operation that does it.

    `inplace` makes no difference.
    """
    _, assignments = overwrite_from_root(variables, root_rank, None, process_set)
    return None if tf.executing_eagerly() else tf.group(assignments)


def broadcast_global_variables(root_rank: int) -> Any:
    """An operation that overwrites all global variables of the default graph with the root's."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "Eager execution has no global variables. Call "
            "broadcast_variables(model.variables, root_rank) instead."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Gives every rank the root's global variables as soon as its Session exists."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with tf.device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


@with_tensorflow_errors
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj` on every rank. It runs at once, and needs no `session`."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` with all its arguments but the object."""
    return partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


@with_tensorflow_errors
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns every member's `obj`, in rank order. It runs at once, and needs no `session`."""
    return objects.allgather_object(obj, name, process_set)
