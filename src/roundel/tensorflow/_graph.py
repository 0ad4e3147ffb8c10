"""Operations as nodes of a graph, one node each. Ranks pair them by the nodes' names."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from roundel.core.operations import Kind
from roundel.tensorflow import _compat
from roundel.tensorflow._call import Call
from roundel.tensorflow._library import kernels

# Default names contain the input's name, so they would grow along a chain of operations.
LONGEST_NAME = 200

OP_TYPES = {
    Kind.ALLREDUCE: "RoundelAllreduce",
    Kind.ALLGATHER: "RoundelAllgather",
    Kind.SPARSE_GATHER: "RoundelSparseGather",
    Kind.BROADCAST: "RoundelBroadcast",
    Kind.ALLTOALL: "RoundelAlltoall",
    Kind.REDUCESCATTER: "RoundelReducescatter",
}


@dataclass
class Trace:
    """What Roundel has put into one graph so far."""

    unordered: list[Any] = field(default_factory=list)
    last_join: list[Any] = field(default_factory=list)
    xla_token: Any = 0
    counted_watches: set[str] = field(default_factory=set)
    spent_marks: dict[tuple[int, int], int] = field(default_factory=dict)


def current_trace() -> Trace:
    return trace_of(tf.compat.v1.get_default_graph())


def trace_of(graph: Any) -> Trace:
    # On the graph itself, because a table elsewhere would keep every graph alive.
    if not hasattr(graph, "_roundel_trace"):
        graph._roundel_trace = Trace()
    trace: Trace = graph._roundel_trace
    return trace


def run(call: Call, tensors: Sequence[Any]) -> list[Any]:
    trace = current_trace()
    with tf.control_dependencies(trace.last_join):
        results = getattr(kernels, f"roundel_{call.kind.name.lower()}")(
            *(tensors if call.kind is Kind.ALLTOALL else [tensors]),
            process_set_id=call.process_set_id,
            reduce_op=call.op,
            prescale_factor=call.prescale_factor,
            postscale_factor=call.postscale_factor,
            root_rank=call.root_rank,
            sends_weights=call.sends_weights,
            ignore_name_scope=call.ignore_name_scope,
            # Outside tf.function nothing keeps the iterations of a loop from overlapping.
            per_iteration=not tf.compat.v1.executing_eagerly_outside_functions(),
            labels=list(call.labels),
            given_name=call.name or "",
            name=_node_name(call, tensors[0]),
        )
    node = results[0].op
    # Weights keep their place in the program, since sending them restarts the count of steps.
    if _compat.orders_side_effects(node.graph) and not call.sends_weights:
        _compat.run_independently(node)
        trace.unordered.append(node)
    return list(results)


def call_of(kind: Kind, node: Any) -> Call:
    """Reads back what `run` wrote into a node."""
    name = node.get_attr("given_name")
    return Call(
        kind,
        node.get_attr("process_set_id"),
        name=(name.decode() if isinstance(name, bytes) else name) or None,
        ignore_name_scope=node.get_attr("ignore_name_scope"),
        op=node.get_attr("reduce_op"),
        prescale_factor=node.get_attr("prescale_factor"),
        postscale_factor=node.get_attr("postscale_factor"),
        root_rank=node.get_attr("root_rank"),
    )


def join() -> Any:
    """In a tf.function, it comes after the operations before it and before those after it."""
    trace = current_trace()
    with tf.control_dependencies(trace.unordered):
        last_rank = kernels.roundel_join(name="HorovodJoin")
    if _compat.orders_side_effects(last_rank.graph):
        trace.unordered, trace.last_join = [], [last_rank.op]
    return last_rank


def _node_name(call: Call, tensor: Any) -> str:
    if call.name:
        allowed = r"[^\w.-]" if call.ignore_name_scope else r"[^\w./-]|/$"
        name = re.sub(allowed, "_", call.name, flags=re.ASCII)
        name = name if name[0].isalnum() else f"Horovod{name}"
    else:
        name = f"Horovod{'Grouped' * call.grouped}{OP_TYPES[call.kind].removeprefix('Roundel')}"
        # A captured eager tensor is named by a counter that ranks needn't share.
        if not isinstance(tensor, _compat.EagerTensor) and not tensor.op.name.isdigit():
            name += "_" + re.sub(r"[^A-Za-z0-9]", "_", tensor.name)
    if len(name) > LONGEST_NAME:
        name = f"{name[:LONGEST_NAME]}_{zlib.crc32(name.encode()):x}"
    # TensorFlow numbers repeated names, and only the members of a set may build its operations.
    return f"{name}_set{call.process_set_id}" if call.process_set_id else name
