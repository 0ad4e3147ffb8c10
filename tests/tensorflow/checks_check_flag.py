"""Under `roundel run --check`, with XLA's auto-clustering allowed on the CPU."""

import os
import tempfile

import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tf_divergence import WAYS, train
from tf_support import RANK, Problem, hvd, matches, ranks_agree


def check_divergence_is_an_error():
    for way in WAYS:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"diverged.*apart"):
            train(way, "apart")
        train(way, "mended", steps=5, broadcast_after=1)


def check_many_gradients_before_the_broadcast_are_one_step():
    for way in ("eager", "function"):
        train(way, "mended", broadcast_after=1, calls_per_step=4)


def check_a_tape_counts_steps_whatever_its_options():
    for options in [{"groups": 1}, {"compression": hvd.Compression.fp16}, {"op": hvd.Min}]:
        train("eager", "mended", broadcast_after=1, calls_per_step=4, **options)
        with pytest.raises(tf.errors.FailedPreconditionError, match="diverged"):
            train("eager", "apart", **options)


def check_a_rank_that_skips_updates_is_caught():
    problem = Problem()
    with pytest.raises(tf.errors.FailedPreconditionError, match="diverged"):
        for batch in Problem.batches():
            problem.tape_step(*batch, rate=0.1 * RANK)


def check_a_joined_rank_blocks_no_comparison():
    problem = Problem()
    step = tf.function(problem.tape_step)
    for batch in list(Problem.batches())[: None if RANK else 0]:
        step(*batch)
    hvd.broadcast_variables(problem.variables, int(hvd.join()))
    for batch in Problem.batches():
        step(*batch)
    ranks_agree(problem.variables)


def check_unnamed_operations_from_different_lines():
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        if RANK:
            hvd.allreduce(1.0)
        else:
            hvd.allreduce(2.0)
        hvd.allgather_object(None)
        os.dup2(stderr, 2)
        os.close(stderr)
        log.seek(0)
        assert "".join(hvd.allgather_object(log.read())).count(f"{__file__}:") == 2


def check_auto_clustering():
    problem = Problem()
    tf.config.optimizer.set_jit("autoclustering")
    step = tf.function(problem.tape_step)
    context.enable_graph_collection()
    for batch in Problem.batches():
        step(*batch)
    [ran] = context.export_run_metadata().function_graphs[:1]
    context.disable_graph_collection()
    tf.config.optimizer.set_jit(False)
    types = {node.op for graph in ran.partition_graphs for node in graph.node}
    assert {"_XlaRun", "RoundelAllreduce"} <= types
    matches(problem.variables, Problem.solved_alone())
