"""The variables that tell a process its place in a job."""

import os

from roundel.core.settings import PREFIXES, Variables


def rank_variables(rank: int, size: int, host: str) -> dict[str, str]:
    """Under both prefixes, so that none that is inherited from another job can win."""
    values = {
        "RANK": rank,
        "SIZE": size,
        "LOCAL_RANK": rank,
        "LOCAL_SIZE": size,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
        "HOSTNAME": host,
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
    }
    return {prefix + name: str(value) for prefix in PREFIXES for name, value in values.items()}


def set_variable(environ: dict[str, str], name: str, value: object) -> None:
    """Sets a setting under its weaker prefix, so that a script may override it under either."""
    environ.pop(f"ROUNDEL_{name}", None)
    environ[f"HOROVOD_{name}"] = str(value)


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size, from the launcher's variables; else (0, 1)."""
    variables = Variables()
    if variables.text("RANK") and variables.text("SIZE"):
        return variables.integer("RANK", 0), variables.integer("SIZE", 1)
    for prefix in ("OMPI_COMM_WORLD_", "PMI_"):
        rank, size = os.environ.get(prefix + "RANK"), os.environ.get(prefix + "SIZE")
        if rank and size:
            return int(rank), int(size)
    return 0, 1
