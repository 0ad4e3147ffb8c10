"""The GPU's handler, which goes through host memory, on the stand-in GPU."""

import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stand_in_gpu as gpu
from jax_cases import RANK, SIZE, all_close, everything, inputs, results

import roundel.jax as rd
from roundel.jax import _device, _lowering

jax.ffi.register_ffi_target(gpu.TARGET, jax.ffi.pycapsule(gpu.handler))
COPIED = gpu.variable("copied_bytes")


def check_operations_on_cuda_and_rocm():
    """Rank 0 is eager, which shows that the two pair up."""
    run = jax.jit(lambda arrays: (rd.barrier(), everything(arrays))[1]) if RANK else None
    for platform in ("CUDA", "ROCM"):
        COPIED.value = 0
        with gpu.in_use(platform):
            found = run(inputs()) if RANK else (rd.barrier(), everything(inputs()))[1]
            all_close(found, results())
        moved = sum(array.nbytes for array in [*inputs().values(), *results().values()])
        assert COPIED.value == (moved if RANK else 0)


@gpu.in_use()
def check_empty_arrays_and_results_that_are_numbers():
    empty, full = jax.jit(lambda tree: rd.allreduce(tree, op=rd.Sum))((jnp.ones((0, 2)), 1))
    assert empty.shape == (0, 2) and full == SIZE
    call = jax.ffi.ffi_call(gpu.TARGET, [jax.typeof(np.int32(0))] * 2, has_side_effect=True)
    assert jax.device_get(call(np.int32(7), kind="size")) == [SIZE, 0]
    assert jax.device_get(call(np.int32(7), kind="join"))[0] in range(SIZE)


@gpu.in_use()
def check_weights_leave_the_gpu_only_to_be_compared():
    optimizer = rd.DistributedOptimizer(optax.sgd(0.1), name="on the gpu")
    update, params = jax.jit(optimizer.update), jnp.ones(100)
    copied = []
    for _ in range(12):
        COPIED.value = 0
        jax.block_until_ready(update(params, optimizer.init(params), params))
        copied.append(COPIED.value // params.nbytes)
    assert set(copied) == {2, 3} and copied.count(3) < 6


@gpu.in_use()
def check_a_drivers_error_is_raised_once_the_earlier_copies_are_over():
    call = jax.ffi.ffi_call(gpu.TARGET, [jax.typeof(np.int32(0))] * 3, has_side_effect=True)
    for good_copies in range(4):
        with (
            gpu.setting(copies_until_error=good_copies),
            pytest.raises(jax.errors.JaxRuntimeError, match="error 1: the stand-in refuses"),
        ):
            jax.device_get(call(*np.int32([1, 2, 3]), kind="echo"))


def check_the_handler_is_tested_before_it_is_used():
    works = _lowering.bridge_works.__wrapped__
    with gpu.in_use():
        assert jax.jit(lambda: works("cpu"))()
        with gpu.setting(copies_until_error=0), pytest.warns(match="Python callback.*refuses"):
            assert not works("cpu")


def check_each_platform_takes_its_way():
    def lowered(platform):
        traced = jax.jit(lambda x: rd.allreduce(x)).trace(jnp.ones((2, 3)))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    for platform in ("cuda", "rocm"):
        with mock.patch.object(_lowering, "bridge_works", return_value=True):
            assert "@roundel(" in lowered(platform)
            assert "operand_layouts = [dense<[1, 0]>" in lowered(platform)
        with (
            mock.patch.object(_lowering, "bridge_works", return_value=False),
            mock.patch("jax._src.interpreters.mlir.ModuleContext.get_backend"),
        ):
            assert "@xla_ffi_python_gpu_callback(" in lowered(platform)
    with pytest.raises(NotImplementedError, match=r"on oneapi\. Call the operation outside jit"):
        lowered("oneapi")


def check_the_test_stays_off_the_other_ranks_gpus():
    gpus = [mock.Mock() for _ in range(3)]
    with mock.patch("jax.local_devices", return_value=gpus):
        assert _device.likeliest("cuda") is gpus[0]
        with mock.patch("jax.live_arrays", return_value=[mock.Mock(devices=lambda: {gpus[2]})]):
            assert _device.likeliest("cuda") is gpus[2]


def check_use_device():
    cpus = jax.devices("cpu")
    rd.use_device()
    assert jax.config.jax_default_device is None

    gpus = [mock.Mock(platform="gpu") for _ in range(4)]

    def select(has_started, visible, used=()):
        arrays = [types.SimpleNamespace(devices=lambda: {*used, *cpus})]
        with (
            mock.patch.object(_device, "device", return_value=2),
            mock.patch("jax._src.xla_bridge.backends_are_initialized", return_value=has_started),
            mock.patch("jax.local_devices", return_value=visible),
            mock.patch("jax.live_arrays", return_value=arrays),
            mock.patch.object(jax.config, "update") as update,
        ):
            rd.use_device()
        return dict(call.args for call in update.call_args_list)

    assert select(False, gpus[2:3]) == {
        **{f"jax_{name}_visible_devices": "2" for name in ("cuda", "rocm", "oneapi")},
        "jax_default_device": gpus[2],
    }
    assert select(True, gpus, used=gpus[2:3]) == {"jax_default_device": gpus[2]}
    with pytest.raises(RuntimeError, match=r"too late.* right after init"):
        select(True, gpus, used=gpus[:1])
