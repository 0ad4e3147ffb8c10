"""Tensors that stay on their device, on a pretend one and on real ones."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest

from roundel.cluster.devices import visible_devices

PRETEND = {"TEST_PRETEND_GPU": "1"}
COUNT_GPUS = """
import torch, roundel.torch as hvd
kind = hvd.use_device().type
print(0 if kind == "cpu" else getattr(torch, kind).device_count())
"""
GPUS = (
    int(subprocess.check_output([sys.executable, "-c", COUNT_GPUS]))
    if visible_devices(os.environ)
    else 0
)


def needs_gpus(count):
    return [pytest.mark.gpu, pytest.mark.skipif(count > GPUS, reason=f"needs {count} GPU(s)")]


test_pretend = jobs.checks(
    __file__,
    *(f"checks_{topic}.py" for topic in ["devices", "ops", "pretend_gpu"]),
    sizes=[3],
    env=PRETEND,
)
test_pretend_elsewhere = jobs.checks(
    __file__,
    *(f"checks_{topic}.py" for topic in ["devices", "gradients", "optimizer", "sparse", "state"]),
    layouts={"hosts": {"hosts": [1, 1], "flags": ["--gloo"], "marks": pytest.mark.slow}},
    env=PRETEND,
)
test_pretend_alone = jobs.checks(
    __file__, "checks_devices.py", sizes=[], slow_sizes=[1], env=PRETEND
)
test_pretend_in_the_lab = jobs.checks(
    __file__,
    "checks_devices.py",
    layouts={"hosts": {"hosts": [2, 1], "flags": ["--gloo"], "lab": True}},
    env={"TEST_PRETEND_GPU": "in the lab"},
)
test_gpus = jobs.checks(
    __file__,
    "checks_devices.py",
    layouts={
        "one": {"size": 1, "marks": needs_gpus(1)},
        "two": {"size": 2, "marks": needs_gpus(2)},
        "shared": {"size": GPUS + 1, "env": {"TEST_SHARES_A_GPU": "1"}, "marks": needs_gpus(1)},
    },
)


def test_a_death_frees_a_script_that_waits_for_its_device():
    source = f"""
    import os, sys
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import pretend_gpu, pytest, torch
    import roundel.torch as hvd

    hvd.init()
    pretend_gpu.running.clear()
    hvd.allreduce(torch.ones(1))
    hvd.barrier()
    if hvd.rank():
        os._exit(0)
    assert pretend_gpu.running.wait(30), "the back end was not aborted"
    with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
        hvd.allreduce(torch.ones(1))
    print("freed")
    """
    assert (
        "freed"
        in jobs.succeeded(jobs.script(2, source, env={"ROUNDEL_START_TIMEOUT": "60"})).stdout
    )


@pytest.mark.slow
def test_a_back_end_that_hangs_or_breaks():
    source = f"""
    import dataclasses, sys
    from unittest import mock
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import pretend_gpu, pytest, torch
    import roundel.torch as hvd
    from roundel.core.transports import torch_group

    # The first rank would wait for the second for good, or until the start time-out.
    for fault, timeout_s in ("is refused", 0), ("never connects", 0.1):
        hvd.init()
        devices = torch_group.latest_devices
        devices._settings = dataclasses.replace(devices._settings, start_timeout_s=timeout_s)
        pretend_gpu.machine.fault = fault if hvd.rank() else "never connects"
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
        hvd.shutdown()

    pretend_gpu.machine.fault = "never closes"
    hvd.init()
    hvd.allreduce(torch.ones(1))
    with mock.patch.object(torch_group.links, "_END_S", 0.1):
        hvd.shutdown()

    pretend_gpu.machine.fault = None
    hvd.init()
    pretend_gpu.running.clear()
    hvd.allreduce(torch.ones(1))
    hvd.barrier()
    pretend_gpu.machine.fault = "loses its link" if hvd.rank() else None
    assert pretend_gpu.running.wait(30), "the back end was not aborted"
    with pytest.raises(hvd.HorovodInternalError, match="NCCL reports an error on rank 1"):
        hvd.barrier()
    """
    stderr = jobs.succeeded(jobs.script(2, source)).stderr
    assert "incompatible constructor arguments" in stderr
    assert "did not answer within 0.1 s" in stderr


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_use_device(monkeypatch, kind):
    import torch

    import roundel.torch as hvd

    chosen = []
    for each in "cuda", "xpu":
        monkeypatch.setattr(torch, each, SimpleNamespace(is_available=lambda: False), raising=False)
    assert hvd.use_device() == torch.device("cpu")
    runtime = SimpleNamespace(is_available=lambda: True, device_count=lambda: 4)
    runtime.set_device = chosen.append
    monkeypatch.setattr(torch, kind, runtime)
    monkeypatch.setattr("roundel.torch._use_device.device", lambda: 2)
    assert [hvd.use_device()] == chosen == [torch.device(kind, 2)]
