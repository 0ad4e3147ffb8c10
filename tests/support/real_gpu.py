"""For the tests that need hardware."""

from pathlib import Path

import jobs
import pytest

NVIDIA_GPUS = len(list(Path("/dev").glob("nvidia[0-9]*")))
# A script exits with this if its framework sees no GPU.
NONE_SEEN = 77

each_way = pytest.mark.parametrize("way", ["host", "nccl"])


def run(source, way):
    """Runs a script on 2 ranks. Through host memory they may share a GPU."""
    if not NVIDIA_GPUS and (way == "nccl" or not Path("/dev/kfd").exists()):
        pytest.skip("There is no such GPU.")
    env = {"ROUNDEL_DEVICE_OPERATIONS": way, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    job = jobs.script(min(NVIDIA_GPUS, 2) if way == "nccl" else 2, source, env=env, timeout=280)
    if job.returncode == NONE_SEEN:
        pytest.skip("This build of the framework sees no GPU.")
    jobs.succeeded(job)
    assert "can't be used" not in job.stderr and "failed its test" not in job.stderr, job.stderr
