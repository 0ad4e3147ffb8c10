"""Which transport carries a job's bytes between hosts: MPI where it can, and else Gloo."""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from roundel.core import mpi
from roundel.core.settings import Settings
from roundel.core.transports import torch_group

TITLES = {"mpi": "MPI", "gloo": "Gloo"}  # In the order of preference.


def for_launcher(environ: Mapping[str, str]) -> str:
    """Gives "mpi" or "gloo", by what this host has, for a job that is about to span hosts."""
    asked = Settings.read(environ).transport
    reasons = {}
    for name in [asked] if asked else TITLES:
        reason = mpi.missing() or _no_starter(environ) if name == "mpi" else torch_group.missing()
        if reason is None:
            return name
        reasons[name] = [reason]
    raise ValueError(_none_is_usable(reasons))


def _no_starter(environ: Mapping[str, str]) -> str | None:
    """A wheel puts its mpiexec beside Python, which is not on the PATH of an inactive venv."""
    path = f"{environ.get('PATH', '')}:{Path(sys.executable).parent}"
    starters = ["mpiexec", "mpirun"] + ["srun"] * ("SLURM_JOB_ID" in environ)
    if any(shutil.which(starter, path=path) for starter in starters):
        return None
    return "there is no mpiexec on the PATH. Load the site's MPI module, or run `pip install mpich`"


def _none_is_usable(reasons: Mapping[str, list[str]]) -> str:
    if len(reasons) == 1:
        heading = f"{TITLES[next(iter(reasons))]} was asked for, and can't be used."
    else:
        heading = "A job on several hosts needs MPI or Gloo, and neither can be used."
    lines = [f"  {TITLES[name]}: {reason}." for name in reasons for reason in reasons[name]]
    return "\n".join([heading, *lines])
