"""The processors that this process may use, as Linux describes them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True, order=True)
class Core:
    """A physical core. `cpus` are those of its SMT siblings that may be used."""

    socket: int
    cpus: tuple[int, ...]


def read_cores(cpus: Iterable[int] | None = None, root: Path = Path("/")) -> list[Core]:
    """The cores that hold `cpus` (by default, this process's affinity), socket by socket."""
    siblings: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0) if cpus is None else cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        socket = read_fact(folder / "physical_package_id")
        core = read_fact(folder / "thread_siblings_list") or str(cpu)
        siblings.setdefault((int(socket) if socket.isdigit() else 0, core), []).append(cpu)
    return sorted(Core(socket, tuple(cpus)) for (socket, _), cpus in siblings.items())


def cap_by_quota(cores: int, root: Path = Path("/")) -> int:
    """How many of `cores` the control groups' CPU quotas let run all the time; at least one."""
    return max(1, min([cores, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    for line in read_fact(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # Every ancestor's quota binds too, and a container sees its own group at the top.
        path = PurePosixPath(group.lstrip("/"))
        for level in (path, *path.parents):
            words = " ".join(read_fact(root / mount / level / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) // int(words[1])


def read_fact(path: Path) -> str:
    """Empty where the file is hidden or missing, as in many containers."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
