"""Misuse raises the types that Horovod's scripts expect, and the job goes on."""

import os
import signal
import threading
import time

import pytest
import tensorflow as tf
from tf_support import MODES, RANK, SIZE, hvd, in_function, in_session, process_set, same

from roundel.core.operations import barrier

errors = tf.errors


def everywhere(error, build, match=None):
    for mode in MODES:
        with pytest.raises(error, match=match):
            mode(build)


def check_ranks_that_disagree():
    other = RANK == 1
    for build in [
        lambda: hvd.allreduce(tf.ones([2 + other]), name="w"),
        lambda: hvd.allreduce(tf.ones([2], tf.int32 if other else tf.float32), name="w"),
        lambda: hvd.allreduce(1.0, op=hvd.Min if other else hvd.Max, name="w"),
        lambda: hvd.allreduce(1.0, prescale_factor=1.0 + other, name="w"),
        lambda: hvd.allgather(tf.ones([2, 2 + other]), name="w"),
        lambda: hvd.broadcast(1.0, RANK, name="w"),
        lambda: hvd.alltoall(tf.ones([SIZE, 2 + other]), name="w"),
        lambda: hvd.reducescatter(tf.ones([4 + other]), name="w"),
    ]:
        everywhere(errors.FailedPreconditionError, build, r'(?s)w".*[Rr]ank 1')
    same(hvd.allreduce(1, op=hvd.Sum), SIZE)


def check_operations_that_cannot_run_during_a_join():
    if RANK:
        everywhere(errors.FailedPreconditionError, lambda: hvd.allgather([1]), "join")
        everywhere(errors.FailedPreconditionError, lambda: hvd.broadcast(1, 1), "join")
    hvd.join()


def check_a_name_in_flight():
    def twice():
        for scope in "ab":
            with tf.name_scope(scope):
                hvd.allreduce(1, name="twice", ignore_name_scope=True)
        return ()

    if RANK == 0:
        with pytest.raises(errors.InvalidArgumentError, match="twice"):
            function = tf.function(twice).get_concrete_function()
            barrier()
            function()
    else:
        barrier()
        time.sleep(2)
        in_function(lambda: hvd.allreduce(1, name="twice"))


def check_bad_splits():
    rows = [1.0] * (SIZE + 1)
    for splits in (None, [1] * (SIZE + 1), [2] * SIZE, [-1] * SIZE, [[1] * SIZE], 1):
        everywhere(errors.InvalidArgumentError, lambda splits=splits: hvd.alltoall(rows, splits))
    with pytest.raises(errors.InvalidArgumentError, match="splits"):
        hvd.alltoall(rows, tf.ones([SIZE]))
    with pytest.raises(TypeError, match="splits"):
        in_session(lambda: hvd.alltoall(rows, tf.ones([SIZE])))


def check_bad_sets_and_roots():
    everywhere(errors.InvalidArgumentError, lambda: hvd.broadcast(1, SIZE))
    with process_set([0]) as first:
        if RANK:
            everywhere(errors.InvalidArgumentError, lambda: hvd.allreduce(1, process_set=first))
            with pytest.raises(errors.InvalidArgumentError):
                hvd.allgather_object(1, process_set=first)
        else:
            everywhere(errors.InvalidArgumentError, lambda: hvd.broadcast(1, 1, process_set=first))
        everywhere(
            NotImplementedError, lambda: hvd.allreduce(1.0, op=hvd.Adasum, process_set=first)
        )
    unknown = hvd.ProcessSet([0])
    unknown.process_set_id = 10
    everywhere(ValueError, lambda: hvd.allreduce(1, process_set=unknown))
    everywhere(errors.InvalidArgumentError, lambda: hvd.allgather([1], process_set=unknown))


def check_bad_reductions():
    everywhere(errors.AbortedError, lambda: hvd.reducescatter([1.0] * SIZE, op=hvd.Max))
    everywhere(ValueError, lambda: hvd.allreduce(1, average=True, op=hvd.Sum))
    everywhere(ValueError, lambda: hvd.allreduce(1, op=17))
    with pytest.raises(errors.InvalidArgumentError):
        hvd.reducescatter(1.0)
    with pytest.raises(ValueError, match="scalar"):
        in_session(lambda: hvd.reducescatter(1.0))
    slices = tf.IndexedSlices(tf.ones([1]), tf.constant([0]))
    for options in ({"op": hvd.Max}, {"prescale_factor": 2}):
        with pytest.raises(NotImplementedError):
            hvd.allreduce(slices, **options)


def check_strings_and_other_misuse():
    with pytest.raises(errors.InvalidArgumentError, match="string"):
        hvd.allgather(["text"])
    with pytest.raises(TypeError, match="string"):
        in_session(lambda: hvd.allgather(["text"]))
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)
    with pytest.raises(ValueError, match="Only variables"):
        hvd.broadcast_variables([tf.ones([1])], 0)


def check_ctrl_c_interrupts_an_eager_wait():
    if RANK == 0:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            hvd.allreduce(1, op=hvd.Sum, name="interrupted")
        signal.signal(signal.SIGINT, previous)
    barrier()
    if RANK:
        same(hvd.allreduce(1, op=hvd.Sum, name="interrupted"), SIZE)


def check_after_a_peer_has_left_and_before_init():
    traced = tf.function(lambda: hvd.allreduce(1, op=hvd.Sum)).get_concrete_function()
    state = hvd.elastic.TensorFlowState([])
    if RANK:
        everywhere(errors.UnknownError, lambda: hvd.allreduce(1), "shut down")
        with pytest.raises(hvd.HorovodInternalError):
            hvd.elastic.run(lambda state: traced())(state)
    hvd.shutdown()
    everywhere(ValueError, lambda: hvd.allreduce(1), "not been initialized")
    for build in (lambda: hvd.allgather([1]), hvd.join, hvd.size_op):
        everywhere(errors.FailedPreconditionError, build, "not been initialized")
    hvd.init()
    same(traced(), SIZE)
