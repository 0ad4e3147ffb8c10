"""What other launchers' variables say about this process."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from roundel.cluster.ranges import expand_counts, expand_hosts

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps: shells, not tasks.
_STEP = "SLURM_STEP_ID", "SLURM_STEPID"
# What job scripts export where the launcher gives no size.
_USERS_SIZE = "ROUNDEL_SIZE|HOROVOD_SIZE|PALS_WORLD_SIZE|WORLD_SIZE"
_Environ = Mapping[str, str]


@dataclass(frozen=True)
class Task:
    """A process that a launcher started. None and "" stand for what the launcher doesn't say."""

    launcher: str
    rank: int
    size: int | None
    local_rank: int | None = None
    local_size: int | None = None
    job: str = ""  # The same for all tasks, and for no other job that is running.
    node: str = ""  # The launcher's name for this host.
    slots: Mapping[str, int] = field(default_factory=dict)  # Tasks by node, from that of rank 0.


def detect(environ: _Environ) -> Task | None:
    """The task of the innermost launcher, not counting Roundel's own; None without one."""
    # Each of these can run inside the later ones, and inherits their variables.
    readers: list[Callable[[_Environ], Task | None]]
    readers = [_open_mpi, _hydra, _pals, _jsrun, _mvapich, _srun, _pmi]
    outer = next(filter(None, (read(environ) for read in readers)), None)
    inner = _torch(environ)
    if outer and not outer.job and environ.get("MASTER_PORT"):
        outer = replace(outer, job=_joined(environ, "MASTER_ADDR", "MASTER_PORT"))
    if inner is None or outer is None or "TORCHELASTIC_RUN_ID" in environ:
        return inner or outer
    # Job scripts often export RANK and WORLD_SIZE. They count only where a task started more ranks.
    return inner if outer.size and (inner.size or 0) > outer.size else outer


def sign_of_others(environ: _Environ) -> str | None:
    """A variable that speaks of several processes, for when `detect` finds no launcher."""
    sizes = *_USERS_SIZE.split("|"), "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
    signs = [name for name in sizes if (_number(environ, name) or 0) > 1]
    if _number(environ, "SLURM_PROCID") and not _is_slurm_shell(environ):
        signs.append("SLURM_PROCID")
    return _joined(environ, *signs) or None


def doubt(environ: _Environ, task: Task | None) -> str | None:
    """A warning for a job of one that may have been meant to have more ranks."""
    if task and task.size is None:
        return (
            f"{task.launcher} doesn't say how many ranks it started, so this process trains alone. "
            "Export ROUNDEL_SIZE with their number."
        )
    if task is None and (_number(environ, "SLURM_NTASKS") or 0) > 1:
        return (
            f"Slurm's job has {environ['SLURM_NTASKS']} tasks, but this process is not a task of "
            "srun, so it trains alone. To use them all, start it with `roundel run` or `srun`."
        )
    return None


def _number(environ: _Environ, *names: str) -> int | None:
    for name in names:
        text = environ.get(name, "").strip()
        if text.isascii() and text.isdigit() and len(text) < 19:
            return int(text)
    return None


def _task(launcher: str, environ: _Environ, names: str, job: str) -> Task | None:
    """`names` are the variables of rank, size, local rank and local size, with | between twins."""
    rank, size, *local = (_number(environ, *name.split("|")) for name in names.split())
    return None if rank is None else Task(launcher, rank, size, local[0], local[1], job)


def _joined(environ: _Environ, *names: str) -> str:
    return " ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def _torch(environ: _Environ) -> Task | None:
    # Not the restart count, which differs from node to node.
    job = _joined(environ, "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
    task = _task("torchrun", environ, "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE", job)
    if task is None or not task.size:
        return None
    if task.local_size is None and environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return replace(task, local_rank=task.rank, local_size=task.size)
    return task


def _open_mpi(environ: _Environ) -> Task | None:
    names = " ".join(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    job = _joined(environ, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    return _task("mpiexec", environ, names, job)


def _hydra(environ: _Environ) -> Task | None:
    """The mpiexec of MPICH and of Intel MPI."""
    if "MPI_LOCALNRANKS" not in environ:
        return None
    job = _joined(environ, "I_MPI_HYDRA_UUID") or _hydra_job(environ)
    names = "PMI_RANK|PMI_ID PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"
    return _task("mpiexec", environ, names, job)


def _hydra_job(environ: _Environ) -> str:
    """No variable names the job, but on each host the proxy behind PMI_FD knows mpiexec's port."""
    fd = _number(environ, "PMI_FD")
    with contextlib.suppress(OSError, OverflowError, IndexError):
        if fd is not None:
            with socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid = struct.unpack("iII", credentials)[0]
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            if "--control-port" in words:
                return words[words.index("--control-port") + 1]
            if environ["MPI_LOCALNRANKS"] == environ.get("PMI_SIZE"):
                return f"{socket.gethostname()} {pid}"
    return ""


def _pals(environ: _Environ) -> Task | None:
    # Some versions give no size, and then the user may.
    names = f"PALS_RANKID PMI_SIZE|{_USERS_SIZE} PALS_LOCAL_RANKID PALS_LOCAL_SIZE"
    return _task("mpiexec", environ, names, _joined(environ, "PALS_APID"))


def _jsrun(environ: _Environ) -> Task | None:
    names = " ".join(f"JSM_NAMESPACE_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return _task("jsrun", environ, names, _joined(environ, "LSB_JOBID", "PMIX_NAMESPACE"))


def _mvapich(environ: _Environ) -> Task | None:
    names = " ".join(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return _task("mpiexec", environ, names, _joined(environ, "MPIRUN_HOST", "MPIRUN_ID"))


def _is_slurm_shell(environ: _Environ) -> bool:
    return (_number(environ, *_STEP) or 0) >= _FIRST_SPECIAL_STEP


def _srun(environ: _Environ) -> Task | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, and runs once.
    rank, size = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_NUM_TASKS")
    if size is None and _number(environ, *_STEP) is not None:
        size = _number(environ, "SLURM_NTASKS", "SLURM_NPROCS")
    if rank is None or not size or _is_slurm_shell(environ):
        return None
    if _number(environ, "PMI_SIZE") not in (None, size):  # Another launcher runs inside the step.
        return None
    # What a user starts in the shell of `srun -n 4 --pty bash` runs once too.
    if (
        not rank
        and "SLURM_PTY_PORT" in environ
        and os.getpid() != _number(environ, "SLURM_TASK_PID")
    ):
        return None
    slots: dict[str, int] = {}
    with contextlib.suppress(KeyError, ValueError):
        counts = expand_counts(environ["SLURM_STEP_TASKS_PER_NODE"])
        slots = dict(zip(expand_hosts(environ["SLURM_STEP_NODELIST"]), counts, strict=True))
    node, local_rank = environ.get("SLURMD_NODENAME", ""), _number(environ, "SLURM_LOCALID")
    job = _joined(environ, "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", *_STEP)
    nodes = len(slots) or _number(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    local_size = size if nodes == 1 else slots.get(node)
    return Task("srun", rank, size, local_rank, local_size, job, node, slots)


def _pmi(environ: _Environ) -> Task | None:
    """Any other launcher of MPI programs."""
    job = _joined(environ, "PMIX_NAMESPACE", "PMI_JOBID", "FLUX_JOB_ID")
    names = f"PMI_RANK|PMIX_RANK PMI_SIZE|{_USERS_SIZE} PMI_LOCAL_RANK PMI_LOCAL_SIZE"
    return _task("mpiexec", environ, names, job)
