"""The hosts of the Slurm, PBS or LSF allocation that this process runs in."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from roundel.cluster.commands import ask
from roundel.cluster.devices import visible_devices
from roundel.cluster.hosts import Host, quote, read_lines, read_slots
from roundel.cluster.ranges import expand_counts, expand_hosts

__all__ = ["Allocation", "allocation", "expand_counts", "expand_hosts"]

_MAX_NODE_FILE_BYTES = 128 << 20  # A line for each core of the largest machines.
_CPU_COUNTS = {"SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_ON_NODE"}
_RENAMED = {"SLURM_NODELIST": "SLURM_JOB_NODELIST", "SLURM_NPROCS": "SLURM_NTASKS"}
# As in `GRES=gpu:a100:4(IDX:0-3)`, or before Slurm 20.11 `GRES=gpu(IDX:0-3)`.
_NODES_AND_GRES = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES(?:_IDX)?=(\S*)", re.M)
_GPU_INDICES = re.compile(r"(?:^|,)gpu\b[^(,]*\(IDX:([0-9,-]+)\)")


@dataclass(frozen=True)
class Allocation:
    """A host's `slots` are the ranks to start there when the user gives no flags."""

    scheduler: str
    hosts: list[Host]


def allocation(environ: Mapping[str, str], root: Path = Path("/")) -> Allocation | None:
    """A host gets the tasks that were asked for; else a rank for each GPU; else one rank.

    Raises ValueError, with one line, if the scheduler's variables or files make no sense.
    """
    environ = {new: environ[old] for old, new in _RENAMED.items() if old in environ} | {**environ}
    for scheduler, sign, read in (
        ("slurm", "SLURM_JOB_NODELIST", _slurm),
        ("pbs", "PBS_NODEFILE", _pbs),
        ("lsf", "LSB_MCPU_HOSTS", _lsf),
    ):
        if environ.get(sign, "").strip():
            try:
                hosts = [Host(name, n) for name, n in read(environ, root).items() if n]
                if not hosts:
                    raise ValueError("It names no host.")
            except ValueError as error:
                where = f"{sign}={quote(environ[sign])}"
                raise ValueError(f"Can't read the allocation ({where}). {error}") from None
            return Allocation(scheduler, hosts)
    return None


def _slurm(environ: Mapping[str, str], _: Path) -> Mapping[str, int]:
    names = expand_hosts(environ["SLURM_JOB_NODELIST"])
    # SLURM_TASKS_PER_NODE is always set, and counts the CPUs if no tasks were asked for.
    tasks = environ.get("SLURM_NTASKS") or environ.get("SLURM_NTASKS_PER_NODE")
    # The one task of `srun --gres=gpu:4 --pty bash` is the shell, and says nothing of ranks.
    if tasks and not environ.get("SLURM_NTASKS") == environ.get("SLURM_STEP_NUM_TASKS") == "1":
        return _slurm_tasks(environ, names)
    gpus = _gpus_from_scontrol(environ) or _gpus_from_variables(environ, names)
    per_gpu = read_slots(environ.get("SLURM_NTASKS_PER_GPU") or "1")
    if any(gpus.get(name) for name in names):
        return {name: gpus.get(name, 0) * per_gpu for name in names}
    # Slurm itself always tells the CPUs too. Whoever gives only the tasks means them.
    if environ.get("SLURM_TASKS_PER_NODE") and not environ.keys() & _CPU_COUNTS and not tasks:
        return _slurm_tasks(environ, names)
    return dict.fromkeys(names, 1)


def _slurm_tasks(environ: Mapping[str, str], names: list[str]) -> Mapping[str, int]:
    if not environ.get("SLURM_TASKS_PER_NODE"):
        if per_node := environ.get("SLURM_NTASKS_PER_NODE"):
            return dict.fromkeys(names, read_slots(per_node))
        return _spread(_total_tasks(environ), names)
    counts = expand_counts(environ["SLURM_TASKS_PER_NODE"])
    if len(counts) != len(names):  # Within a step, such as `srun --pty bash`, they are the step's.
        names = expand_hosts(environ.get("SLURM_STEP_NODELIST", "")) or names
    if len(counts) != len(names):
        raise ValueError(f"SLURM_TASKS_PER_NODE has {len(counts)} counts for {len(names)} hosts.")
    # `sbatch -N2 -n4 --ntasks-per-node=3` leaves 3(x2), and means 4 tasks.
    tasks = dict(zip(names, counts, strict=True))
    surplus = sum(tasks.values()) - _total_tasks(environ) if environ.get("SLURM_NTASKS") else 0
    while surplus > 0:
        most = max(tasks.values())
        for name in [name for name in reversed(tasks) if tasks[name] == most][:surplus]:
            tasks[name] -= 1
            surplus -= 1
    return tasks


def _total_tasks(environ: Mapping[str, str]) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := environ["SLURM_NTASKS"]):
        raise ValueError(f"SLURM_NTASKS must be a whole number, not {quote(text)}.")
    return int(text)


def _gpus_from_scontrol(environ: Mapping[str, str]) -> Mapping[str, int]:
    """No variable tells the GPUs of `salloc --gres`, nor how `--gpus` fell on the nodes."""
    job = environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        return {}
    answer = ask(["scontrol", "--details", "show", "job", job], environ) or ""
    # The number of an array also lists its other jobs, which may share a node with this one.
    record = next((r for r in answer.split("\n\n") if r.startswith(f"JobId={job} ")), "")
    return {
        name: sum(len(expand_hosts(f"[{each}]")) for each in _GPU_INDICES.findall(gres))
        for nodes, gres in _NODES_AND_GRES.findall(record)
        for name in expand_hosts(nodes)
    }


def _gpus_from_variables(environ: Mapping[str, str], names: list[str]) -> Mapping[str, int]:
    def count(variable: str) -> int:  # As in `4` or `a100:2,v100:2`.
        return sum(read_slots(each.rpartition(":")[2]) for each in environ[variable].split(","))

    if environ.get("SLURM_GPUS"):
        return _spread(count("SLURM_GPUS"), names)
    for variable in ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"):
        if environ.get(variable):
            return dict.fromkeys(names, count(variable))
    return {}


def _spread(total: int, names: list[str]) -> Mapping[str, int]:
    return {name: len(range(index, total, len(names))) for index, name in enumerate(names)}


def _pbs(environ: Mapping[str, str], root: Path) -> Mapping[str, int]:
    tasks = Counter(_words(environ["PBS_NODEFILE"]))
    # Torque has a line for each core, whatever the job does with it, and lists the GPUs apart.
    if (path := environ.get("PBS_GPUFILE")) and Path(path).is_file():
        gpus = Counter(word.rpartition("-gpu")[0].partition(".")[0] for word in _words(path))
        per_host = {name: gpus[name.partition(".")[0]] for name in tasks}
        if any(per_host.values()):
            return per_host
    return _tasks_or_gpus(tasks, environ, root)


def _words(path: str) -> Iterable[str]:
    return (line.strip() for line in read_lines(path, _MAX_NODE_FILE_BYTES) if line.strip())


def _lsf(environ: Mapping[str, str], root: Path) -> Mapping[str, int]:
    words = environ["LSB_MCPU_HOSTS"].split()
    if len(words) % 2:
        raise ValueError("It must look like `a 4 b 4`.")
    tasks: Counter[str] = Counter()
    for name, count in zip(words[::2], words[1::2], strict=True):
        tasks[name] += read_slots(count)
    return _tasks_or_gpus(tasks, environ, root)


def _tasks_or_gpus(
    tasks: Mapping[str, int], environ: Mapping[str, str], root: Path
) -> Mapping[str, int]:
    """One task a host is what PBS and LSF give unasked. The job's script runs on the first."""
    if any(count != 1 for count in tasks.values()):
        return tasks
    return dict.fromkeys(tasks, len(visible_devices(environ, root)) or 1)
