"""The one place that loads, starts and ends MPI.

Starting MPI under the wrong launcher aborts the process or gives a world of one, and it can't be
undone. So the library is examined first, without importing `mpi4py.MPI`, which would start it.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib
import os
import stat
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from roundel.core import exits, pmi
from roundel.core.packages import find_package, import_failure
from roundel.core.settings import Settings, Variables

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_INSTALL = "`pip install mpi4py` with the site's MPI, or `pip install mpi4py mpich` without one"
_VERSION_TEXT_BYTES = 1 << 16  # MPI_MAX_LIBRARY_VERSION_STRING is 8192 at most.
# The first name that a library's version text holds is its own; the rest derive from MPICH.
_NAMES = ("Open MPI", "Cray MPICH", "Intel(R) MPI", "MVAPICH", "MPICH")
# For the other ranks to report their own errors, before MPI_Abort ends them.
_ABORT_GRACE_S = 1.0

_started_here = False
_job_failed = False
_is_forked_child = False


@dataclass(frozen=True)
class Library:
    """`protocols` are the ways in which it can learn from a launcher where its peers are."""

    name: str
    protocols: frozenset[str]

    @classmethod
    def named(cls, name: str, has_pmix: bool = False) -> "Library":
        if name == "Open MPI":
            return cls(name, frozenset({"PMIx"}))
        others = ["PMIx"] * has_pmix + ["Cray PMI"] * (name == "Cray MPICH")
        return cls(name, frozenset({"PMI", *others}))

    @property
    def srun_plugin(self) -> str:
        """What to pass to `srun --mpi=`."""
        if "Cray PMI" in self.protocols:
            return "cray_shasta"
        return "pmix" if "PMIx" in self.protocols else "pmi2"


@functools.cache
def library() -> Library | None:
    """The MPI library that mpi4py would use. This loads it, and doesn't start it."""
    try:
        # A wheel of mpi4py looks for the library here, to choose among its own modules.
        spec = find_package("mpi4py.MPI")
        if spec is None:
            return None
        symbols = ctypes.CDLL(spec.origin)
        text = ctypes.create_string_buffer(_VERSION_TEXT_BYTES)
        symbols.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    except (ImportError, OSError, RuntimeError, AttributeError):
        return None
    version = text.value.decode(errors="replace").lower()
    names = (name for name in _NAMES if name.lower() in version)
    name = "Open MPI" if hasattr(symbols, "ompi_mpi_comm_self") else next(names, "MPI")
    # Intel's loads PMIx later, if it is told where from.
    is_told = name == "Intel(R) MPI" and "pmix" in os.environ.get("I_MPI_PMI_LIBRARY", "")
    return Library.named(name, has_pmix=is_told or hasattr(symbols, "PMIx_Init"))


def missing() -> str | None:
    """None if MPI is installed, else what is missing and how to install it."""
    if import_failure("mpi4py"):
        return f"mpi4py is not installed. Run {_INSTALL}"
    if library() is None:
        return (
            "mpi4py can't load an MPI library. Load the site's MPI module, set MPI4PY_LIBMPI to "
            "the path of its libmpi.so, or run `pip install mpich`"
        )
    return None


def module() -> Any:
    """`mpi4py.MPI` if MPI is running in this process, else None."""
    loaded = sys.modules.get("mpi4py.MPI")
    return loaded if loaded and loaded.Is_initialized() and not loaded.Is_finalized() else None


def obstacle(size: int | None, environ: Mapping[str, str] = os.environ) -> str | None:
    """Why `start` would not give a world of `size` processes, or of any size. It starts nothing."""
    loaded = sys.modules.get("mpi4py.MPI")
    if _is_forked_child or (loaded and loaded.Is_finalized()):
        return "MPI has been finalized, or this process was forked, and it can't be started again"
    if running := module():
        return _size_obstacle(running.COMM_WORLD.size, size)
    if size and size > 1 and not _protocols(environ):
        return (
            "the job's launcher offers MPI no way to connect. Start the job with "
            "`roundel run --mpi`, `mpiexec`, or `srun` with `--mpi=pmi2` or `--mpi=pmix`"
        )
    found = library()
    return missing() if found is None else launcher_obstacle(found, size, environ)


def launcher_obstacle(found: Library, size: int | None, environ: Mapping[str, str]) -> str | None:
    """Why this library can't start `size` processes under the launcher that set `environ`."""
    offered = _protocols(environ)
    if size in (1, None) and not offered and not {"SLURM_STEP_ID", "PMI_FD"} & environ.keys():
        return None
    usable = offered & found.protocols
    if not usable:
        return (
            f"{found.name} can't start under this launcher, which offers "
            f"{' and '.join(sorted(offered)) or 'no process manager'}. "
            f"Use the mpiexec that came with it, or `srun --mpi={found.srun_plugin}`"
        )
    # The variables may be an outer launcher's, as for torchrun's workers under srun.
    if "PMI" in usable or "PALS_RANKID" in environ:
        counts = ["PMI_SIZE"]
    else:
        counts = ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
    count = next((environ[name] for name in counts if environ.get(name, "").isdecimal()), None)
    return None if count is None else _size_obstacle(int(count), size)


def _protocols(environ: Mapping[str, str]) -> set[str]:
    """The ways in which the launcher lets MPI processes find each other."""
    signs = {
        "PMI": "PMI_PORT" in environ or _is_socket(environ.get("PMI_FD", "")),
        "PMIx": "PMIX_NAMESPACE" in environ,
        "Cray PMI": bool({"PALS_APID", "PMI_CONTROL_PORT", "ALPS_APP_PE"} & environ.keys()),
    }
    return {protocol for protocol, present in signs.items() if present}


def _is_socket(fd: str) -> bool:
    """A process that a task starts inherits PMI_FD, but seldom the descriptor."""
    try:
        return stat.S_ISSOCK(os.fstat(int(fd)).st_mode)
    except (ValueError, OSError, OverflowError):
        return False


def _size_obstacle(found: int, size: int | None) -> str | None:
    if size in (found, None):
        return None
    return (
        f"MPI's world has size {found}, and the job has size {size}. Start the job with "
        "`roundel run --mpi`, or with the mpiexec of the library that mpi4py uses"
    )


def start() -> "Intracomm":
    """Starts MPI unless it is running, and gives COMM_WORLD. All of its processes must call it."""
    global _started_here
    if "mpi4py.MPI" not in sys.modules:
        # Its own exit handler would also run in a forked child, and can't be told of a failure.
        importlib.import_module("mpi4py").rc(initialize=False, finalize=False)
    from mpi4py import MPI

    if not MPI.Is_initialized():
        if _protocols(os.environ) >= {"PMI", "PMIx"}:
            # Hydra starts its proxies with srun, whose PMIx variables would make MPICH abort.
            os.environ.setdefault("MPIR_CVAR_PMI_VERSION", "1")
        # Without the script's own calls, those of `init` and of the carrier never overlap.
        alone = Settings.read().mpi_threads_disabled
        level = MPI.THREAD_SERIALIZED if alone else MPI.THREAD_MULTIPLE
        # mpi4py's own call keeps the GIL, which would stop the rendezvous from timing it out.
        # As for the linker, a preloaded profiler's function comes first.
        preloaded = getattr(ctypes.CDLL(None), "MPI_Init_thread", None)
        initialize = preloaded or ctypes.CDLL(MPI.__file__).MPI_Init_thread
        with _launchers_care():
            code = initialize(None, None, level, ctypes.byref(ctypes.c_int()))
        if code:
            raise MPI.Exception(code)
        for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
            comm.Set_errhandler(MPI.ERRORS_RETURN)
        _started_here = True
    return MPI.COMM_WORLD


def _launchers_care() -> contextlib.AbstractContextManager[None]:
    is_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    if is_srun and _is_socket(fd := os.environ.get("PMI_FD", "")):
        return pmi.shorter_values(int(fd))
    return contextlib.nullcontext()


def world_of(size: int) -> "Intracomm | None":
    """COMM_WORLD, if MPI can be started safely under this launcher and has `size` processes."""
    if obstacle(size):
        return None
    everyone = start()
    return everyone if everyone.size == size else None


def thread_obstacle(settings: Settings) -> str | None:
    """Why a thread of Roundel's may not call the running MPI, or None."""
    MPI = module()
    level = MPI.Query_thread()
    script_keeps_out = _started_here or settings.mpi_threads_disabled
    if level >= (MPI.THREAD_SERIALIZED if script_keeps_out else MPI.THREAD_MULTIPLE):
        return None
    name = {MPI.THREAD_SINGLE: "single", MPI.THREAD_FUNNELED: "funneled"}.get(level, "serialized")
    return (
        f'MPI was started with the thread level "{name}", and Roundel calls it from a thread of '
        'its own. Ask for "multiple", which is the default of mpi4py.rc.thread_level'
    )


def ranks_within(part: Any, whole: Any) -> list[int]:
    """The ranks that the processes of one communicator have in another, with -1 for a stranger."""
    theirs, everyone = part.Get_group(), whole.Get_group()
    try:
        ranks = theirs.Translate_ranks(None, everyone)
    finally:
        theirs.Free()
        everyone.Free()
    return sorted(-1 if rank == module().UNDEFINED else rank for rank in ranks)


def is_left_to_us() -> bool:
    """Whether the script has told mpi4py not to start MPI, as it would for Horovod's `init`."""
    package = sys.modules.get("mpi4py")
    return package is not None and not package.rc.initialize


def start_on_import() -> None:
    """Overrides `mpi4py.rc.initialize = False`, for a script that believes MPI to be running."""
    os.environ.setdefault("MPI4PY_RC_INITIALIZE", "1")


def note_failure() -> None:
    """Says that a peer may be dead, so that MPI_Finalize might never return."""
    global _job_failed
    _job_failed = True


def _finish() -> None:
    MPI = module()
    if MPI is None or _is_forked_child:
        return
    error, status = exits.uncaught_exception(), exits.exit_status()
    if (error or status or _job_failed) and Variables().text("RENDEZVOUS"):
        # Our launcher ends the others. MPI_Abort would have its agents killed before they report.
        if not ((error or status) and _started_here):  # Else Python's own exit will do.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(status or 1)
    elif (error or _job_failed) and MPI.COMM_WORLD.size > 1:
        # Merely leaving would strand the ranks that wait in MPI_Finalize, for srun lets them live.
        importlib.import_module("mpi4py.run").set_abort_status(error or 1)
        time.sleep(_ABORT_GRACE_S)
    elif _started_here:
        MPI.Finalize()


def _disown() -> None:
    global _is_forked_child
    _is_forked_child = True


# A rank that exits with an error must not wait in MPI_Finalize for ranks that wait for it.
if Variables().text("RENDEZVOUS") and Variables().text("CPU_OPERATIONS") == "mpi":
    exits.watch_sys_exit()
# Exit handlers run in reverse, so this follows `shutdown` and the script's own.
atexit.register(_finish)
os.register_at_fork(after_in_child=_disown)
