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
from roundel.launch.environment import set_variable
from roundel.launch.hosts import assign, parse_hosts, read_hostfile
from roundel.launch.job import Job, LaunchError, Program
from roundel.launch.names import identify, is_this_host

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


def route(job: Job, wishes: Wishes) -> Job:
    """Gives `job` its hosts, transport and program. Raises LaunchError."""
    wishes = replace(wishes, interfaces=_interfaces(wishes.interfaces))
    inherited = dict(job.environ)
    if wishes.interfaces:
        set_variable(inherited, "GLOO_IFACE", ",".join(wishes.interfaces))
        inherited.pop("OMPI_MCA_btl_tcp_if_exclude", None)  # Open MPI refuses to have both lists.
    job = replace(job, environ=inherited | _network_variables(wishes))
    environ = job.full_environ
    # A rank that starts a job of its own has neither its launcher's choice nor its allocation.
    is_nested = _is_rank(job.environ)
    asked = wishes.transport or Settings.read(job.variables if is_nested else environ).transport
    # Each task of a step that calls `horovod.run` wants results of its own.
    keeps_to_itself = is_nested or (job.call and srun.step_size(environ) > 1)
    try:
        granted = None if keeps_to_itself else allocation(environ)
    except ValueError as error:
        raise LaunchError(str(error)) from None
    hosts, granted = _hosts(wishes, granted)
    transport = _transport(job, asked, several=len(hosts) > 1)
    program = None
    if transport == "mpi" or len(hosts) > 1 or not is_this_host(hosts[0].name):
        program = _program(hosts, granted, transport == "mpi", wishes, environ)
    elif granted and srun.step_size(environ) > 1:  # This task has only its own share of the host.
        program = _program(hosts, granted, False, wishes, environ)
    bind = job.bind and not (isinstance(program, mpiexec.Mpiexec) and program.binding)
    return replace(job, hosts=hosts, transport=transport, program=program, bind=bind)


def is_spare_task(wishes: Wishes, environ: Mapping[str, str]) -> bool:
    """Under `srun roundel run`, task 0 starts the job, unless each asks for one on its own host."""
    if _is_rank(environ) or srun.step_size(environ) == 1 or environ.get("SLURM_PROCID") == "0":
        return False
    return not _is_localhost(_listed(wishes))


def _is_rank(environ: Mapping[str, str]) -> bool:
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


def _listed(wishes: Wishes) -> list[Host]:
    if wishes.hosts is not None:
        return parse_hosts(wishes.hosts)
    return [] if wishes.hostfile is None else read_hostfile(wishes.hostfile)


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
    share, rest = divmod(size, len(granted.hosts))
    return [Host(host.name, share + (i < rest)) for i, host in enumerate(granted.hosts)], granted


def _transport(job: Job, asked: str | None, several: bool) -> str:
    """On one host "gloo" needs no library. It means what it did to Horovod: not under mpiexec."""
    is_needed = several or asked == "mpi"
    if not is_needed and (asked or not _imports_mpi4py(job)):
        return "gloo"
    from roundel.core.transports import choice  # Most jobs have one host, and start faster without.

    environ = {name: text for name, text in job.full_environ.items() if not _CHOICE.fullmatch(name)}
    try:
        return choice.for_launcher(environ | {"ROUNDEL_CONTROLLER": asked or ""})
    except ValueError as error:
        if is_needed:
            raise LaunchError(str(error)) from None
        return "gloo"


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


def _program(
    hosts: list[Host],
    granted: Allocation | None,
    for_mpi: bool,
    wishes: Wishes,
    environ: Mapping[str, str],
) -> Program | None:
    """None means ssh."""
    scheduler = granted.scheduler if granted else None
    arguments = _split(wishes.mpi_args, "--mpi-args")
    binding = _split(wishes.binding_args, "--binding-args")
    if granted and scheduler == "slurm" and srun.is_present(environ):
        plugin: str | None = "none"
        if for_mpi:  # The user's own words are meant for mpiexec.
            plugin = None if arguments or binding else srun.plugin_for_mpi(environ)
        if plugin is not None:
            tasks = {host.name: host.slots for host in granted.hosts}
            return srun.Srun(plugin, any(host.slots > tasks[host.name] for host in hosts))
    if not for_mpi and scheduler != "pbs":
        return None
    found = mpiexec.find(environ, for_mpi, in_pbs=scheduler == "pbs")
    if found is None:
        if for_mpi:
            raise LaunchError(
                "No mpiexec fits the MPI library that mpi4py loads. Put that library's own on the "
                "PATH, or use --gloo."
            )
        return None
    is_remote = any(not is_this_host(host.name) for host in hosts)
    logs_in = is_remote and granted is None and found.kind != mpiexec.PALS
    return replace(found, logs_in=logs_in, binding=binding, arguments=arguments)


def _split(text: str | None, flag: str) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise LaunchError(f"Can't split {flag} into words: {str(error).lower()}.") from None
