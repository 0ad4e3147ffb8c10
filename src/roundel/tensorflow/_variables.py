"""Variables, whether TensorFlow's own or Keras 3's wrappers around them."""

import operator
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel.core.operations import Kind
from roundel.core.process_set import ProcessSet, id_of
from roundel.tensorflow import _collective
from roundel.tensorflow._call import Call
from roundel.tensorflow._compat import tf_variable


def is_variable(value: Any) -> bool:
    return isinstance(tf_variable(value), tf.Variable)


def key_of(variable: Any) -> int:
    return id(tf_variable(variable))


def label_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def value_of(variable: Any) -> Any:
    """What the variable holds at this point of the program, never cast for mixed precision."""
    variable = tf_variable(variable)
    return variable.read_value() if isinstance(variable, tf.Variable) else variable


def overwrite_from_root(
    variables: Iterable[Any], root_rank: int, name: str | None, process_set: ProcessSet
) -> tuple[list[Any], list[Any]]:
    """Returns the root's values, and in a graph the operations that assign them."""
    given = list(variables)
    variables = [tf_variable(variable) for variable in given]
    for variable in variables:
        if not isinstance(variable, tf.Variable):
            raise ValueError(
                f"Only variables can be overwritten, and this is a {type(variable).__name__}. "
                "Use broadcast for a tensor."
            )
    call = Call(
        Kind.BROADCAST,
        id_of(process_set),
        name or "broadcast_variables",
        root_rank=operator.index(root_rank),
        grouped=True,
        sends_weights=True,
        labels=[label_of(variable) for variable in given],
    )
    values = _collective.run(call, [value_of(variable) for variable in variables])
    return values, [
        variable.assign(value, read_value=False)
        for variable, value in zip(variables, values, strict=True)
    ]
