"""`mpi_built` and its kin. Nothing is built into Roundel, so they say what can be used now."""

import contextlib
import functools
import importlib
import re
from collections.abc import Sequence
from pathlib import Path

from roundel.core import mpi, world
from roundel.core.packages import find_package
from roundel.core.process_set import global_process_set
from roundel.core.settings import Settings
from roundel.core.transports import nccl


def mpi_built() -> bool:
    """Whether mpi4py is installed, with an MPI library that it can load."""
    return mpi.missing() is None


def mpi_enabled() -> bool:
    """Whether MPI spans the job, so that a script can use mpi4py. It may not have started yet."""
    job = world.current
    if job is not None and (job.transport == "mpi" or global_process_set.mpi_comm is not None):
        return True
    if not mpi.module() and (job.settings if job else Settings.read()).transport == "gloo":
        return False
    return mpi.obstacle(job.membership.launcher_size if job else None) is None


def mpi_threads_supported() -> bool:
    """Whether a script may call mpi4py while Roundel does. ValueError unless `mpi_enabled`."""
    if not mpi_enabled():
        raise ValueError(
            "MPI is not enabled. Install mpi4py, and start the job with `roundel run --mpi`."
        )
    if running := mpi.module():
        return bool(running.Query_thread() == running.THREAD_MULTIPLE)
    # Starting MPI here would hang a script that asks on one rank only.
    mpi.start_on_import()
    return not Settings.read().mpi_threads_disabled


def gloo_built() -> bool:
    """True: scripts take it to mean that jobs run without MPI, and shared memory does that."""
    return True


def gloo_enabled() -> bool:
    """Whether the job runs on Gloo, or without MPI."""
    return (world.current is not None and world.current.transport == "gloo") or not mpi_enabled()


def nccl_built() -> int:
    """The version of NCCL or RCCL, such as 22703 for 2.27.3, or 0 if neither can be used."""
    if not (cuda_built() or rocm_built()):
        return 0
    major, minor, patch = _nccl_version()
    return major * (10000 if (major, minor) >= (2, 9) else 1000) + minor * 100 + patch


def ddl_built() -> bool:
    """False: IBM's DDL is not supported."""
    return False


def ccl_built() -> bool:
    """Whether PyTorch is built for XPU, and so exchanges tensors through oneCCL."""
    return "xpu" in _torch_builds()


def cuda_built() -> bool:
    """Whether CUDA tensors can stay on their devices: PyTorch has CUDA, or nccl4py has NCCL."""
    return "cuda" in _torch_builds() or (nccl.missing() is None and any(_nccl_version()))


def rocm_built() -> bool:
    """Whether PyTorch is built for ROCm, and so exchanges tensors through RCCL."""
    return "hip" in _torch_builds()


@functools.cache
def _torch_builds() -> frozenset[str]:
    """Reads torch/version.py as text, because importing PyTorch takes seconds."""
    spec = find_package("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = path.read_text() if path and path.exists() else ""
    return frozenset(re.findall(r"^(cuda|hip|xpu)\b[^=\n]*= *['\"]\d", text, re.MULTILINE))


def _nccl_version() -> tuple[int, int, int]:
    from importlib import metadata  # Slow to import.

    for wheel in ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return _three(re.findall(r"\d+", metadata.version(wheel)))
    if _torch_builds() & {"cuda", "hip"}:
        # It has its own copy, or was built without any.
        with contextlib.suppress(AttributeError):
            return _three(importlib.import_module("torch.cuda.nccl").version())
    return 0, 0, 0


def _three(parts: Sequence[int | str]) -> tuple[int, int, int]:
    return int(parts[0]), int(parts[1]), int(parts[2])
