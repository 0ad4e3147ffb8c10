"""Eager operations, which go straight to the engine on the caller's thread.

A kernel would be deaf to Ctrl-C, and TensorFlow would build and keep one for every new name.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

from roundel._native import Failure
from roundel.core import operations
from roundel.core.buffers import Buffer, allocated_arrays, describe_array
from roundel.core.errors import HorovodInternalError
from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet
from roundel.tensorflow import _compat
from roundel.tensorflow._call import Call

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ERRORS = {
    Failure.BAD_ARGUMENT: tf.errors.InvalidArgumentError,
    Failure.PRECONDITION: tf.errors.FailedPreconditionError,
    Failure.UNSUPPORTED_OP: tf.errors.AbortedError,
    Failure.JOB_ENDED: tf.errors.UnknownError,
}


def with_tensorflow_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the engine's failures raise what they raise in a graph."""

    @wraps(function)
    def translating(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (ValueError, RuntimeError) as error:
            # Core raises the error for a missing `init` without asking the engine.
            default = Failure.PRECONDITION if isinstance(error, HorovodInternalError) else None
            failure = getattr(error, "failure", default)
            if failure is None:
                raise
            raise _ERRORS[failure](None, None, str(error)) from None

    return translating


def describe(tensor: Any) -> Buffer:
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool) or tensor.dtype.is_quantized:
        raise _invalid(
            f"A tensor of {tensor.dtype.name} can't be exchanged. Cast it to a number or a bool, "
            "or send it with broadcast_object or allgather_object."
        )
    return describe_array(np.asarray(_compat.array_view(tensor)))


@with_tensorflow_errors
def run(call: Call, tensors: Sequence[Any]) -> list[Any]:
    splits = None
    if call.kind is Kind.ALLTOALL:
        tensors, splits = tensors[:1], _splits(tensors[1])
    buffers = [describe(tensor) for tensor in tensors]
    operation = operations.start(
        call.kind,
        buffers,
        name=call.name,
        process_set=_set_with_id(call.process_set_id),
        op=call.op,
        prescale_factor=call.prescale_factor,
        postscale_factor=call.postscale_factor,
        root_rank=call.root_rank,
        numbers=splits,
        grouped=call.grouped,
        # The last tensor, since TensorFlow keeps the indices that may come first on the host.
        on_device="CPU" not in tensors[-1].device,
        sends_weights=call.sends_weights,
        labels=call.labels,
        wait=True,
    )
    arrays = allocated_arrays(operation, [array.dtype for array, _ in buffers])
    results = [
        _compat.eager_tensor(array, tensor.dtype)
        for array, tensor in zip(arrays, tensors, strict=True)
    ]
    if call.kind is Kind.ALLTOALL:
        results.append(tf.constant(operation.received_splits, tf.int32))
    return results


@with_tensorflow_errors
def join() -> Any:
    return tf.constant(operations.join(), tf.int32)


def _splits(splits: Any) -> list[int] | None:
    if splits.dtype != tf.int32 or splits.shape.rank != 1:
        raise _invalid(
            f"alltoall: splits must be a vector of int32, not {splits.dtype.name} of the shape "
            f"{splits.shape}."
        )
    return splits.numpy().tolist() or None


def _invalid(message: str) -> Exception:
    error: Exception = tf.errors.InvalidArgumentError(None, None, message)
    return error


@cache
def _set_with_id(process_set_id: int) -> ProcessSet:
    process_set = ProcessSet([])
    process_set.process_set_id = process_set_id
    return process_set
