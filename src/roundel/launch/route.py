"""Decides where a job's ranks go, which transport they use, and what starts them."""

import ast
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from roundel.cluster.hosts import Host
from roundel.cluster.schedulers import Allocation, allocation
from roundel.core.settings import Settings, Variables
from roundel.launch import mpiexec, srun
from roundel.launch.environment import NOT_INHERITED, set_variable
from roundel.launch.hosts import assign, parse_hosts, read_hostfile
from roundel.launch.job import Job, LaunchError, Program
from roundel.launch.names import identify, is_this_host
from roundel.launch.via import Via

_MAX_SCRIPT_BYTES = 4 << 20
_CHOICE = re.compile(r"(ROUNDEL|HOROVOD)_(CPU_OPERATIONS|CONTROLLER)")
_TCP_ONLY = {
    "NCCL_IB_DISABLE": "1",
    "UCX_TLS": "tcp,self",
    "FI_PROVIDER": "tcp",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
}


@dataclass(frozen=True)
class Wishes:
    """What the flags of `roundel run`, or the arguments of `horovod.run`, say of the route."""

    size: int | None = None
    hosts: str | None = None
    hostfile: str | None = None
    transport: str | None = None
    interfaces: Sequence[str] = ()
    tcp: bool = False
    mpi_args: str | None = None
    binding_args: str | None = None
    via: Sequence[str] = ()  # A line of srun or mpiexec, which starts the ranks as it stands.
    ssh: bool = False  # Whether a port or a key is given. `route` sets it.
    chosen: Sequence[Host] = ()  # In place of any list. `route_to` sets it.


def route(job: Job, wishes: Wishes) -> Job:
    """Gives `job` its hosts, transport and program. Raises LaunchError.

    An elastic job gets all the slots that it may use, and no program: see `route_to`.
    """
    speaks_of_ssh = bool(job.ssh_port or job.ssh_identity)
    wishes = replace(wishes, interfaces=_interfaces(wishes.interfaces), ssh=speaks_of_ssh)
    inherited = {
        name: text for name, text in job.environ.items() if not NOT_INHERITED.fullmatch(name)
    }
    if wishes.interfaces:
        set_variable(inherited, "GLOO_IFACE", ",".join(wishes.interfaces))
        inherited.pop("OMPI_MCA_btl_tcp_if_exclude", None)  # Open MPI refuses to have both lists.
    job = replace(job, environ=inherited | _network_variables(wishes))
    environ = job.full_environ
    # A rank that starts a job of its own has neither its launcher's choice nor its allocation.
    is_nested = is_rank(job.environ)
    asked = wishes.transport or Settings.read(job.variables if is_nested else environ).transport
    # Each task of a step that calls `horovod.run` wants results of its own.
    keeps_to_itself = is_nested or (job.call and srun.step_size(environ) > 1)
    try:
        granted = None if keeps_to_itself else allocation(environ)
    except ValueError as error:
        raise LaunchError(str(error)) from None
    if job.elastic and wishes.via:
        raise LaunchError("An elastic job starts ranks as it needs them, so it can't use --via.")
    if job.elastic:
        return _route_elastic(job, wishes, granted, asked)
    hosts, granted = _hosts_of_line(wishes, granted) if wishes.via else _hosts(wishes, granted)
    several = len(hosts) > 1
    preferred = _transport(job, asked, several)
    is_settled = not several or bool(asked) or _imports_mpi4py(job)
    transport, program = preferred or "gloo", None
    if wishes.via:
        return _through_line(replace(job, hosts=hosts), Via(wishes.via), preferred, is_settled)
    if transport == "mpi":
        is_optional = not is_settled and _has_gloo()
        program = _for_mpi(hosts, granted, wishes, environ, is_optional)
        transport = "mpi" if program else "gloo"
    # A task of a step has only its own share of the host.
    is_enough = not several and is_this_host(hosts[0].name) and srun.step_size(environ) == 1
    if granted and not program and not is_enough:
        program = _without_mpi(hosts, granted, wishes, environ)
    kind = program.kind if isinstance(program, mpiexec.Mpiexec) else None
    # Only the ranks can tell whether such an mpiexec serves their library.
    is_unsure = transport == "mpi" and kind in (mpiexec.PALS, mpiexec.UNKNOWN)
    return replace(
        job,
        hosts=hosts,
        transport=transport,
        ranks_choose=not is_settled and (preferred is None or is_unsure),
        program=program,
        bind=job.bind and not (isinstance(program, mpiexec.Mpiexec) and program.binding),
    )


def route_to(job: Job, wishes: Wishes, hosts: Sequence[Host]) -> Job:
    """The job of fixed size that starts processes on `hosts` for an elastic one."""
    wishes = replace(wishes, size=None, transport=job.transport, chosen=hosts)
    return route(replace(job, elastic=None), wishes)


def _route_elastic(job: Job, wishes: Wishes, granted: Allocation | None, asked: str | None) -> Job:
    """Gloo, which re-forms in place, unless the job needs MPI."""
    assert job.elastic is not None
    hosts = _listed(wishes, elastic=True)
    if hosts:
        assign(hosts, job.elastic.start_np)
    elif job.elastic.discovery is None:
        # Of an allocation it takes what --max-np allows, or else -np, or else all.
        slots = sum(host.slots for host in granted.hosts) if granted else 0
        size = max(job.elastic.start_np, min(slots, job.elastic.max_np or wishes.size or slots))
        hosts = _hosts(replace(wishes, size=size), granted)[0]
    if asked is None and _imports_mpi4py(job):
        asked = "mpi"
    if asked == "mpi" or len(hosts) > 1:
        asked = _transport(job, asked or ("gloo" if _has_gloo() else None), several=True)
    return replace(job, hosts=hosts, transport=asked or "gloo")


def is_spare_task(wishes: Wishes, environ: Mapping[str, str]) -> bool:
    """Under `srun roundel run`, task 0 starts the job, unless each asks for one on its own host."""
    if is_rank(environ) or srun.step_size(environ) == 1 or environ.get("SLURM_PROCID") == "0":
        return False
    return not _is_localhost(_listed(wishes))


def is_rank(environ: Mapping[str, str]) -> bool:
    return Variables(environ).text("RENDEZVOUS") is not None


def _is_localhost(hosts: Sequence[Host]) -> bool:
    return len(hosts) == 1 and hosts[0].name in ("localhost", "127.0.0.1")


def _interfaces(lists: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(",".join(lists).replace(",", " ").split()))


def _network_variables(wishes: Wishes) -> dict[str, str]:
    variables = dict(_TCP_ONLY) if wishes.tcp else {}
    if names := ",".join(wishes.interfaces):
        variables |= {"NCCL_SOCKET_IFNAME": names, "OMPI_MCA_btl_tcp_if_include": names}
        if wishes.tcp:
            variables |= {"UCX_NET_DEVICES": names, "FI_TCP_IFACE": wishes.interfaces[0]}
    return variables


def _listed(wishes: Wishes, elastic: bool = False) -> list[Host]:
    if wishes.chosen:
        return list(wishes.chosen)
    if wishes.hosts is not None:
        return parse_hosts(wishes.hosts, elastic)
    return [] if wishes.hostfile is None else read_hostfile(wishes.hostfile, elastic)


def _hosts(wishes: Wishes, granted: Allocation | None) -> tuple[list[Host], Allocation | None]:
    """Each host with its number of ranks, and the allocation if they all lie within it."""
    size, listed = wishes.size, _listed(wishes)
    if listed:
        hosts = assign(listed, size) if size else listed
        if granted is None or _is_localhost(hosts):
            return hosts, None
        keys = identify([host.name for host in (*granted.hosts, *hosts)])
        nodes = {keys[host.name]: host.name for host in granted.hosts}
        if all(keys[host.name] in nodes for host in hosts):
            return [Host(nodes[keys[host.name]], host.slots) for host in hosts], granted
        return hosts, None
    if granted is None:
        if size is None:
            raise LaunchError("Give the number of processes before the command, as in `-np 2`.")
        return [Host("localhost", size)], None
    if size is None:
        return granted.hosts, granted
    if size <= sum(host.slots for host in granted.hosts):
        return assign(granted.hosts, size), granted
    # The job asked for nodes and not for tasks, most likely.
    return _spread(size, granted.hosts), granted


def _spread(size: int, hosts: Sequence[Host]) -> list[Host]:
    share, rest = divmod(size, len(hosts))
    return [Host(host.name, share + (i < rest)) for i, host in enumerate(hosts[:size])]


def _hosts_of_line(
    wishes: Wishes, granted: Allocation | None
) -> tuple[list[Host], Allocation | None]:
    """Only the line's program knows where the ranks go, so any allocated host may get some."""
    size = Via(wishes.via).size
    if size == 0 or (size and wishes.size not in (None, size)):
        raise LaunchError(f"The line after --via starts {size} ranks, not {wishes.size or 'any'}.")
    size = size or wishes.size
    if granted and size and not _listed(wishes) and size != sum(h.slots for h in granted.hosts):
        return _spread(size, granted.hosts), granted
    return _hosts(replace(wishes, size=size), granted)


def _through_line(job: Job, line: Via, preferred: str | None, is_settled: bool) -> Job:
    """Only the ranks can tell whether the line's program serves their MPI."""
    transport, environ = preferred or "gloo", job.full_environ
    if transport == "mpi" and line.name == "srun":
        plugin = srun.plugin_for_mpi(srun.plugins(environ), environ)
        if plugin is None and not is_settled and _has_gloo():
            return replace(job, transport="gloo", program=line)
        line = replace(line, plugin=plugin)
    ranks_choose = preferred != "gloo" and not is_settled
    return replace(job, transport=transport, ranks_choose=ranks_choose, program=line)


def _transport(job: Job, asked: str | None, several: bool) -> str | None:
    """On one host "gloo" needs no library. It means what it did to Horovod: not under mpiexec.

    None if this Python has neither. The command may have another, or never call `init`.
    """
    if not several and asked != "mpi" and (asked or not _imports_mpi4py(job)):
        return "gloo"
    from roundel.core.transports import choice  # Most jobs have one host, and start faster without.

    environ = {name: text for name, text in job.full_environ.items() if not _CHOICE.fullmatch(name)}
    try:
        return choice.for_launcher(environ | {"ROUNDEL_CONTROLLER": asked or ""})
    except ValueError as error:
        if asked:
            raise LaunchError(str(error)) from None
        return None


def _has_gloo() -> bool:
    from roundel.core.transports import torch_group

    return torch_group.missing() is None


def _imports_mpi4py(job: Job) -> bool:
    if job.call:
        return b"mpi4py" in job.call
    words = list(job.command)
    for before, word in zip(["", *words], words, strict=False):
        if before == "-m":
            return word.partition(".")[0] == "mpi4py"
        if before == "-c":
            return _names_mpi4py(word)
        if word.endswith(".py"):
            try:
                if Path(word).is_file() and Path(word).stat().st_size <= _MAX_SCRIPT_BYTES:
                    return _names_mpi4py(Path(word).read_text(errors="replace"))
            except OSError:
                pass
            break
    return False


def _names_mpi4py(source: str) -> bool:
    if "mpi4py" not in source:
        return False
    try:
        nodes = list(ast.walk(ast.parse(source.removeprefix("\ufeff"))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    return any(module.partition(".")[0] == "mpi4py" for module in modules)


def _for_mpi(
    hosts: list[Host],
    granted: Allocation | None,
    wishes: Wishes,
    environ: Mapping[str, str],
    is_optional: bool,
) -> Program | None:
    """None if MPI can't be started with confidence, and the job can do without it."""
    is_for_mpiexec = (wishes.mpi_args or "").strip() or (wishes.binding_args or "").strip()
    if granted and _has_srun(granted, environ) and not is_for_mpiexec:
        offered = srun.plugins(environ)
        if plugin := srun.plugin_for_mpi(offered, environ):
            return _srun(plugin, hosts, granted)
        if is_optional and not offered:
            return None
    found = _mpiexec(hosts, granted, wishes, environ, for_mpi=True)
    if found is None and not is_optional:
        raise LaunchError(
            "No mpiexec fits the MPI library that mpi4py loads. Put that library's own on the "
            "PATH, or use --gloo."
        )
    return found


def _without_mpi(
    hosts: list[Host], granted: Allocation, wishes: Wishes, environ: Mapping[str, str]
) -> Program | None:
    """None means ssh."""
    if _has_srun(granted, environ):
        return _srun("none", hosts, granted)
    if granted.scheduler == "pbs":
        return _mpiexec(hosts, granted, wishes, environ, for_mpi=False)
    return None


def _has_srun(granted: Allocation, environ: Mapping[str, str]) -> bool:
    return granted.scheduler == "slurm" and srun.is_present(environ)


def _srun(plugin: str, hosts: list[Host], granted: Allocation) -> srun.Srun:
    tasks = {host.name: host.slots for host in granted.hosts}
    return srun.Srun(plugin, any(host.slots > tasks[host.name] for host in hosts))


def _mpiexec(
    hosts: list[Host],
    granted: Allocation | None,
    wishes: Wishes,
    environ: Mapping[str, str],
    for_mpi: bool,
) -> mpiexec.Mpiexec | None:
    scheduler = granted.scheduler if granted else None
    found = mpiexec.find(environ, for_mpi, in_pbs=scheduler == "pbs")
    if found is None:
        return None
    names = [host.name for host in hosts]
    if granted:
        knows_hosts = names == [host.name for host in granted.hosts[: len(hosts)]]
    else:
        knows_hosts = all(map(is_this_host, names))
    # In an allocation it asks the scheduler, unless that is out of reach or the user speaks of ssh.
    is_stranded = scheduler == "slurm" and not srun.is_present(environ)
    needs_ssh = not granted or is_stranded or wishes.ssh
    return replace(
        found,
        logs_in=needs_ssh and found.kind != mpiexec.PALS and not all(map(is_this_host, names)),
        knows_hosts=knows_hosts,
        binding=_split(wishes.binding_args, "--binding-args"),
        arguments=_split(wishes.mpi_args, "--mpi-args"),
    )


def _split(text: str | None, flag: str) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise LaunchError(f"Can't split {flag} into words: {str(error).lower()}.") from None
