"""Which transport carries a job's bytes between hosts: MPI where it can, and else Gloo.

Hosts may differ in their packages and variables, so the ranks share what each has found, and all
decide from the same answers.
"""

import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from roundel.core import mpi
from roundel.core.errors import HorovodInternalError
from roundel.core.packages import import_failure
from roundel.core.rendezvous import Membership
from roundel.core.rendezvous.over_mpi import start_within
from roundel.core.rendezvous.ranks import name_ranks, name_some
from roundel.core.settings import Settings
from roundel.core.sharing import share
from roundel.core.transports import torch_group

SHARED_MEMORY = "shared memory"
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


def for_world(membership: Membership, settings: Settings, comm: Any) -> str:
    """Gives "mpi", "gloo" or SHARED_MEMORY on every rank, or raises on every rank.

    It starts MPI if the job needs it or has asked for it. `comm` is `init`'s communicator, or None.
    """
    asked = _asked(membership, settings)
    if len(membership.hosts) == 1:
        is_wanted = asked == "mpi" or mpi.is_left_to_us()
        if _all(is_wanted and not _start_obstacle(membership, comm, asked), "starts MPI"):
            start_within(settings.start_timeout_s)
        return SHARED_MEMORY
    reasons = {}
    for name in [asked] if asked else TITLES:
        if name == "mpi":
            reasons[name] = _try_mpi(membership, settings, comm, asked)
        else:
            reasons[name] = _complaints(membership, "Gloo", torch_group.missing() or _broken())
        if not reasons[name]:
            return name
    raise HorovodInternalError(f"init: {_none_is_usable(reasons)}")


def _asked(membership: Membership, settings: Settings) -> str | None:
    """What any rank asks for holds for all."""
    asked = [(ranks, name) for ranks, name in share("transport", settings.transport) if name]
    if len(asked) > 1:
        wishes = "; ".join(
            f"{TITLES[name]} on {name_ranks(ranks)} ({_name_hosts(membership, ranks)})"
            for ranks, name in asked
        )
        raise ValueError(
            f"init: the ranks ask for different transports: {wishes}. Give HOROVOD_CPU_OPERATIONS "
            "and HOROVOD_CONTROLLER the same value everywhere, or unset them."
        )
    return asked[0][1] if asked else None


def _try_mpi(membership: Membership, settings: Settings, comm: Any, asked: str | None) -> list[str]:
    """No rank starts MPI unless all can, for it would wait for the others."""
    obstacle = mpi.missing() or _start_obstacle(membership, comm, asked)
    if complaints := _complaints(membership, "MPI can start", obstacle):
        return complaints
    start_within(settings.start_timeout_s)
    obstacle = _start_obstacle(membership, comm, asked) or mpi.thread_obstacle(settings)
    return _complaints(membership, "MPI has started", obstacle)


def _broken() -> str | None:
    failure = import_failure("torch")
    return failure and f"PyTorch can't be imported ({failure}): pip install torch"


def _start_obstacle(membership: Membership, comm: Any, asked: str | None) -> str | None:
    if comm is not None:
        return None
    obstacle = mpi.obstacle(membership.launcher_size)
    if obstacle or mpi.module() or asked or membership.size == membership.launcher_size:
        return obstacle
    return (
        f"all {membership.launcher_size} processes must start MPI together, and this world has "
        f"{membership.size} of them. Let each run `from mpi4py import MPI` before `init`"
    )


def _all(holds: bool, name: str) -> bool:
    return all(answer for _, answer in share(name, holds))


def _complaints(membership: Membership, name: str, mine: str | None) -> list[str]:
    return [
        f"on {_name_hosts(membership, ranks)}, {reason}"
        for ranks, reason in share(name, mine)
        if reason
    ]


def _name_hosts(membership: Membership, ranks: Sequence[int]) -> str:
    indices = sorted({membership.host_of[rank] for rank in ranks})
    return name_some([membership.hosts[index] for index in indices])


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
