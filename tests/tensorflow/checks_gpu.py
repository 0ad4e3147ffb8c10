"""Compiled functions on the stand-in GPU."""

import contextlib
from unittest import mock

import checks_xla
import pytest
import stand_in_gpu as gpu
import tensorflow as tf
from tf_support import RANK, compiled, eagerly, hvd

from roundel.core import xla
from roundel.tensorflow import _compat, _xla

with gpu.in_use(), mock.patch.dict(xla.HANDLERS, Host=gpu.handler):
    assert xla.register(_compat.xla_ffi_api(), "Host") is None
assert _xla.obstacle() is None


@contextlib.contextmanager
def visible(kind):
    devices = [tf.config.PhysicalDevice(f"/physical_device:{kind}:0", kind)]
    _xla._test_on_gpu.cache_clear()
    with mock.patch("tensorflow.config.get_visible_devices", return_value=devices):
        yield


@gpu.in_use()
def check_steps_on_the_gpu():
    gpu.variable("copied_bytes").value = 0
    with visible("GPU"):
        checks_xla.check_every_dtype_and_the_queries()
        checks_xla.check_unknown_dimensions()
        checks_xla.check_a_training_step_matches_one_process()
    assert gpu.variable("copied_bytes").value > 1000


@gpu.in_use()
def check_a_rank_on_the_cpu_is_a_mismatch():
    with pytest.raises(tf.errors.FailedPreconditionError, match="GPU data"):
        (compiled if RANK else eagerly)(lambda: hvd.allreduce(1.0, name="misplaced"))


def check_xla_is_told_the_layouts():
    """A GPU's compiler would otherwise hand over a transposed tensor as it lies."""
    step = tf.function(lambda x: hvd.allreduce(tf.transpose(x)), jit_compile=True)
    text = step.experimental_get_compiler_ir(tf.ones([2, 3]))(stage="hlo")
    assert "operand_layout_constraints={f32[3,2]{1,0}, s64[]}" in text


@gpu.in_use()
def check_what_cannot_compile_says_what_to_change():
    with visible("XPU"), pytest.raises(NotImplementedError, match=r"XPU.*jit_compile=False"):
        compiled(lambda: hvd.allreduce(1.0))
    with (
        visible("GPU"),
        gpu.setting(copies_until_error=0),
        pytest.raises(
            NotImplementedError, match=r"(?s)failed its test.*refuses.*jit_compile=False"
        ),
    ):
        compiled(lambda: hvd.allreduce(1.0))
