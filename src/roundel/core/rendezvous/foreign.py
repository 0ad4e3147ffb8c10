"""Tells when another launcher started several tasks, which would each train alone."""

from collections.abc import Mapping

from roundel.core.errors import HorovodInternalError
from roundel.core.settings import Variables

# The variable, the value that it has in a job of one, and who sets it. SLURM_NTASKS is absent on
# purpose: the shell of a batch job has it too, and a script that this shell starts runs once.
_SIGNS = (
    ("OMPI_COMM_WORLD_SIZE", 1, "mpiexec"),
    ("MV2_COMM_WORLD_SIZE", 1, "mpiexec"),
    ("PALS_LOCAL_SIZE", 1, "mpiexec"),
    ("PALS_RANKID", 0, "mpiexec"),
    ("JSM_NAMESPACE_SIZE", 1, "jsrun"),
    ("WORLD_SIZE", 1, "torchrun"),
    ("SLURM_STEP_NUM_TASKS", 1, "srun"),
    ("PMI_SIZE", 1, "mpiexec"),
    ("PMI_RANK", 0, "mpiexec"),
    ("PMIX_RANK", 0, "mpiexec"),
)


def refuse_foreign_launcher(environ: Mapping[str, str]) -> None:
    size = Variables(environ).integer("SIZE", 1)
    if size > 1:
        raise _refusal(f"a launcher that is not Roundel's (HOROVOD_SIZE={size})")
    for variable, alone, launcher in _SIGNS:
        value = environ.get(variable, "").strip()
        if value.isdecimal() and int(value) > alone:
            raise _refusal(f"{launcher} ({variable}={value})")


def _refusal(launcher: str) -> HorovodInternalError:
    return HorovodInternalError(
        f"init: this process is one of several started by {launcher}, and this release can't "
        "connect them, so each would train alone. Start the job with "
        "`roundel run -np N python script.py` instead."
    )
