"""The variables that tell a process its place in a job."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from roundel.core.rendezvous.foreign import detect
from roundel.core.settings import PREFIXES, Variables
from roundel.launch.starter import Site

CALL_FDS = "ROUNDEL_CALL_FDS"  # Where a rank reads its function, and where it writes the result.

_NOT_FORWARDED = re.compile(
    r"""
    CUDA_VISIBLE_DEVICES | OLDPWD | BASH_FUNC_.* | (HOROVOD|ROUNDEL)_SECRET_KEY
    # The launcher's host and login.
    | HOST(NAME)? | DISPLAY | XAUTHORITY | SSH_(AGENT_PID|AUTH_SOCK|CLIENT|CONNECTION|TTY)
    | KRB5CCNAME | XDG_(RUNTIME_DIR|SESSION_\w+) | DBUS_SESSION_BUS_ADDRESS | TMUX(_PANE)? | STY
    # Its place, if it is itself a task.
    | SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|STEPID|STEP_\w+|TOPOLOGY_ADDR\w*|PTY_\w+)
    | SLURM_(SRUN_COMM_\w+|PMIX\w+|PMI2_\w+) | SLURMD_NODENAME
    | PMI_(FD|PORT|ID|RANK|SIZE|JOBID|LOCAL_RANK|LOCAL_SIZE|CONTROL_\w+) | MPI_LOCAL(RANKID|NRANKS)
    | PMIX_(RANK|NAMESPACE|HOSTNAME|SERVER_\w+) | OMPI_COMM_WORLD_\w+
    | PALS_(RANKID|LOCAL_RANKID|LOCAL_SIZE|NODEID|APID|APINFO|FD|SPOOL_DIR)
    """,
    re.VERBOSE | re.DOTALL,
)

# A rank's own job is no part of an elastic one, and its ranks choose GPUs anew.
NOT_INHERITED = re.compile(r"(HOROVOD|ROUNDEL)_(ELASTIC(_DESK|_PROCESS)?|OWN_DEVICES)")
_OF_A_JOB = re.compile(
    rf"""{NOT_INHERITED.pattern} | (HOROVOD|ROUNDEL)_(
    (LOCAL_|CROSS_)?(RANK|SIZE) | HOSTNAME | RENDEZVOUS | GLOO_RENDEZVOUS_\w+ | SECRET_KEY
    | CALL_FDS
    )""",
    re.VERBOSE,
)


def without_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Less the variables that make a process a rank of some job."""
    return {name: text for name, text in environ.items() if not _OF_A_JOB.fullmatch(name)}


def settings_of(environ: Mapping[str, str]) -> dict[str, str]:
    """What the ranks in another scheduler's slots get of their driver's environment."""
    return {name: text for name, text in without_job(environ).items() if name.startswith(PREFIXES)}


def forwarded(environ: Mapping[str, str]) -> dict[str, str]:
    """What other hosts get of the launcher's environment."""
    return {name: text for name, text in environ.items() if not _NOT_FORWARDED.fullmatch(name)}


def rank_variables(
    sites: Sequence[Site], transport: str, ranks_choose: bool = False
) -> Iterator[dict[str, str]]:
    """For each rank, site by site."""
    size = sum(len(site.ranks) for site in sites)
    cross_sizes = Counter(local_rank for site in sites for local_rank in range(len(site.ranks)))
    cross_ranks: Counter[int] = Counter()
    choice = {"ROUNDEL_CPU_OPERATIONS": "auto"} if ranks_choose else {}
    for site in sites:
        for local_rank, rank in enumerate(site.ranks):
            across = cross_ranks[local_rank], cross_sizes[local_rank]
            cross_ranks[local_rank] += 1
            local = local_rank, len(site.ranks)
            yield place_variables(transport, site.name, (rank, size), local, across) | choice


def place_variables(
    transport: str,
    host: str,
    world: tuple[int, int],
    local: tuple[int, int],
    cross: tuple[int, int],
) -> dict[str, str]:
    """Each pair is a rank and a size. Under both prefixes, so that none of another job can win."""
    values: dict[str, object] = {
        "HOSTNAME": host,
        "CONTROLLER": transport,
        "CPU_OPERATIONS": transport,
    }
    for scope, (rank, size) in (("", world), ("LOCAL_", local), ("CROSS_", cross)):
        values |= {f"{scope}RANK": rank, f"{scope}SIZE": size}
    return {prefix + name: str(each) for prefix in PREFIXES for name, each in values.items()}


def torch_variables(place: Mapping[str, str]) -> dict[str, str]:
    """What a script for `torchrun` reads, from `place_variables`. Its store needs no variables."""
    names = {"SIZE": "WORLD_SIZE", "LOCAL_SIZE": "LOCAL_WORLD_SIZE"}
    return {
        names.get(name, name): place[f"ROUNDEL_{name}"]
        for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    }


def rendezvous_variables(sites: Sequence[Site], endpoints: Sequence[str]) -> dict[str, str]:
    """For scripts that take Horovod's variables to find the launcher."""
    ports = {
        address: port for address, _, port in (e.rpartition(":") for e in endpoints) if address
    }
    known = [site.launcher_address for site in sites if not site.is_here]
    address = next((each for each in (*known, *ports) if each in ports), None)
    if address is None:
        return {}
    return {"HOROVOD_GLOO_RENDEZVOUS_ADDR": address, "HOROVOD_GLOO_RENDEZVOUS_PORT": ports[address]}


def launcher_endpoint(variables: Mapping[str, str]) -> tuple[str, int] | None:
    """Reads what `rendezvous_variables` gave."""
    address = variables.get("HOROVOD_GLOO_RENDEZVOUS_ADDR")
    return (
        (address.strip("[]"), int(variables["HOROVOD_GLOO_RENDEZVOUS_PORT"])) if address else None
    )


def set_variable(environ: dict[str, str], name: str, value: object) -> None:
    """Sets a setting under its weaker prefix, so that a script may override it under either."""
    environ.pop(f"ROUNDEL_{name}", None)
    environ[f"HOROVOD_{name}"] = str(value)


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size, from the launcher's variables; else (0, 1)."""
    variables = Variables()
    if variables.text("RANK") and variables.text("SIZE"):
        return variables.integer("RANK", 0), variables.integer("SIZE", 1)
    task = detect(os.environ)
    return (task.rank, task.size) if task and task.size else (0, 1)
