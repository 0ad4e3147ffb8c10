"""Finds the mpiexec that belongs to mpi4py's library, and speaks each kind's dialect."""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from roundel.cluster.hosts import Host
from roundel.core import mpi
from roundel.launch.job import Job, LaunchError
from roundel.launch.names import is_this_host

HYDRA, INTEL, OPEN_MPI, PALS = "MPICH", "Intel MPI", "Open MPI", "PALS"
# By a phrase of `mpiexec --version`.
_KINDS = {
    "Intel(R) MPI": INTEL,
    "HYDRA": HYDRA,
    "Open MPI": OPEN_MPI,
    "OpenRTE": OPEN_MPI,
    "Spectrum MPI": OPEN_MPI,
    "mpiexec version": PALS,
}
_RANK_VARIABLES = {
    HYDRA: ("PMI_RANK", "PMI_ID", "PMIX_RANK"),
    INTEL: ("PMI_RANK", "PMI_ID"),
    OPEN_MPI: ("OMPI_COMM_WORLD_RANK",),
    PALS: ("PALS_RANKID",),
}
_NAMES = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.mpich", "mpiexec.openmpi")
_LIBRARY = re.compile(r" (/.*/libmpi(?:ch|_ibm|_cray|_gnu\w*)?\.so[\d.]*)$", re.MULTILINE)
_VERSION_TIMEOUT_S = 30
# Job scripts for Horovod are full of these. Open MPI 5 takes them with two dashes only.
_ONCE_WITH_ONE_DASH = ("-bind-to", "-map-by", "-rank-by", "-mca", "-report-bindings")


@dataclass(frozen=True)
class Mpiexec:
    """A `Program`. `binding` and `arguments` are the user's own words."""

    path: str
    kind: str
    logs_in: bool = False
    binding: Sequence[str] = ()
    arguments: Sequence[str] = ()
    name: str = "mpiexec"

    @property
    def rank_variables(self) -> Sequence[str]:
        return _RANK_VARIABLES[self.kind]

    def prepare(self, job: Job, folder: Path, environ: dict[str, str]) -> list[str]:
        # To the other hosts, "localhost" would be themselves.
        hosts = [
            replace(host, name=socket.gethostname())
            if len(job.hosts) > 1 and is_this_host(host.name)
            else host
            for host in job.hosts
        ]
        dialect = {OPEN_MPI: self._open_mpi, PALS: self._pals}.get(self.kind, self._hydra)
        logins = _ssh_options(job, folder) if self.logs_in else None
        flags, lines = dialect(hosts, str(folder / "hosts"), environ, logins)
        (folder / "hosts").write_text("".join(f"{line}\n" for line in lines))
        # The agent enters the working directory, for it can say on which host that fails.
        flags += ["-wdir" if self.kind in (HYDRA, INTEL) else "--wdir", "/"]
        if self.kind in (HYDRA, INTEL) and len(hosts) > 1 and job.settings.gloo_interfaces:
            flags += self._unless_given("-iface", job.settings.gloo_interfaces[0])
        own = [*self.binding, *self.arguments]
        if self.kind == OPEN_MPI:
            own = [f"-{word}" if word in _ONCE_WITH_ONE_DASH else word for word in own]
        return [self.path, *flags, *own, "-n", str(job.size)]

    def _unless_given(self, flag: str, *values: str) -> list[str]:
        given = {word.lstrip("-").partition("=")[0] for word in (*self.binding, *self.arguments)}
        return [] if flag.lstrip("-") in given else [flag, *values]

    def _hydra(
        self, hosts: list[Host], file: str, environ: dict[str, str], logins: str | None
    ) -> tuple[list[str], list[str]]:
        flags = ["-machinefile" if self.kind == INTEL else "-f", file]
        if self.kind == INTEL and not self.binding:
            environ.setdefault("I_MPI_PIN", "0")
        flag, variable = "-launcher", "HYDRA_LAUNCHER_EXTRA_ARGS"
        if self.kind == INTEL:
            flag, variable = "-bootstrap", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"
        if logins:
            flags += self._unless_given(flag, "ssh")
            environ[variable] = f"{logins} {environ.get(variable, '')}".strip()
        elif len(hosts) == 1 and is_this_host(hosts[0].name):
            flags += self._unless_given(flag, "fork")  # Else it asks Slurm for "localhost".
        users = [f" user={host.user}" if host.user else "" for host in hosts]
        return flags, [f"{h.name}:{h.slots}{user}" for h, user in zip(hosts, users, strict=True)]

    def _open_mpi(
        self, hosts: list[Host], file: str, environ: dict[str, str], logins: str | None
    ) -> tuple[list[str], list[str]]:
        flags = ["--allow-run-as-root", "--hostfile", file]
        flags += self._unless_given("--map-by", "slot:OVERSUBSCRIBE")
        flags += self._unless_given("--bind-to", "none")
        # It passes on only the variables that are named. Their values stay off the command line.
        given = {word.partition("=")[0] for word in self.arguments}
        for name in sorted(environ.keys() - given):
            if name.isidentifier() and name.isascii() and not name.startswith(("OMPI_", "PRTE_")):
                flags += ["-x", name]
        if logins:  # Version 4 calls it rsh, and 5 ssh. Only this host may have the key.
            for prefix in ("OMPI_MCA_plm_rsh_", "PRTE_MCA_plm_ssh_"):
                environ[f"{prefix}args"] = f"{logins} {environ.get(f'{prefix}args', '')}".strip()
                environ.setdefault(f"{prefix}no_tree_spawn", "1")
        return flags, [f"{host.login} slots={host.slots}" for host in hosts]

    def _pals(
        self, hosts: list[Host], file: str, _: dict[str, str], __: str | None
    ) -> tuple[list[str], list[str]]:
        most = hosts[0].slots
        if any(host.slots != most for host in hosts[:-1]) or hosts[-1].slots > most:
            raise LaunchError(
                "PALS starts the same number of ranks on every host; only the last may have fewer."
            )
        flags = ["--hostfile", file, "--ppn", str(most), "--no-transfer"]
        return flags + self._unless_given("--cpu-bind", "none"), [host.name for host in hosts]


def find(environ: Mapping[str, str], for_mpi: bool, in_pbs: bool) -> Mpiexec | None:
    """`for_mpi` means that it must fit the library. Else any will do, to start ranks for Gloo."""
    library = mpi.library() if for_mpi else None
    on_path = environ.get("PATH", os.defpath).split(os.pathsep)
    # PALS is how a Cray starts ranks, whatever comes with the library.
    if in_pbs and (first := next(_candidates(on_path), None)) and first.kind == PALS:
        return first
    folders = [*(_folders_of_library() if for_mpi else []), *on_path]
    folders.append(str(Path(sys.executable).parent))
    for candidate in _candidates(folders):
        if library is None or (candidate.kind == OPEN_MPI) == (library.name == "Open MPI"):
            return candidate
    return None


def _candidates(folders: Sequence[str]) -> Iterator[Mpiexec]:
    paths = [shutil.which(name, path=folder) for folder in folders if folder for name in _NAMES]
    for path in dict.fromkeys(filter(None, paths)):
        try:
            answer = subprocess.run(
                [path, "--version"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_VERSION_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired):
            continue
        text = (answer.stdout + answer.stderr).decode(errors="replace")
        if kind := next((kind for sign, kind in _KINDS.items() if sign in text), None):
            yield Mpiexec(str(Path(path).absolute()), kind)


def _folders_of_library() -> list[str]:
    """Such as PREFIX/bin, for PREFIX/lib/libmpi.so or PREFIX/lib/release/libmpi.so."""
    match = _LIBRARY.search(os.fsdecode(Path("/proc/self/maps").read_bytes()))
    return [f"{prefix}/bin" for prefix in Path(match[1]).parents[1:3]] if match else []


def _ssh_options(job: Job, folder: Path) -> str:
    """mpiexec splits them at spaces, so the key goes by a name that has none."""
    identity = None
    if job.ssh_identity is not None:
        (folder / "identity").symlink_to(job.ssh_identity)
        identity = str(folder / "identity")
    return " ".join(job.ssh_options(identity))
