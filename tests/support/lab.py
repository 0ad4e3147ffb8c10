"""A private cluster on this machine: a head and the hosts n1 to n8, with sshd and Slurm.

docs/development.md describes it. `python tests/support/lab.py COMMAND...` runs a command on the
head of a new one.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SUPPORT = Path(__file__).resolve().parent
FILES = SUPPORT / "lab_files"
OPEN_MPI = SUPPORT.parent.parent / ".envs/openmpi"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
PATH = f"{Path(sys.executable).parent}:{SYSTEM_PATH}"

PROGRAMS = ("unshare", "nsenter", "ip", "tc", "ssh", "sshd", "munged", "slurmctld", "slurmd")
DAEMONS = ("sshd", "sshd-session", "munged", "slurmctld", "slurmscriptd", "slurmd", "slurmstepd")
SLURM_NODES = 4
BOOT_TIMEOUT_S = 60
POLL_S = 0.05

# The shell outlives a killed pytest, so the folder goes however the lab ends.
BOOT = 'unshare --pid --fork --kill-child --mount --net --uts --ipc bash "$@"; rm -rf "$0"'


class LabError(RuntimeError):
    pass


class Process(NamedTuple):
    host: str
    pid: int  # As this machine numbers it, so `os.kill` takes it. Each host has its own numbers.
    command: str


def mpi(name):
    """The variables that select "mpich" or "openmpi" for this Python, in the lab or outside it."""
    prefix = {"mpich": Path(sys.prefix), "openmpi": OPEN_MPI}[name]
    if not (prefix / "bin/mpiexec").exists():
        raise LabError(f"{name} is not in {prefix}. `make test-cluster` installs it.")
    if name == "mpich":
        return {"PATH": PATH}
    return {
        "PATH": f"{prefix}/bin:{PATH}",
        "MPI4PY_LIBMPI": f"{prefix}/lib/libmpi.so.40",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
        "OMPI_MCA_btl_tcp_if_exclude": "lo,docker0",  # It hangs on an address that all hosts have.
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "PMIX_MCA_psec": "native",
    }


def finish(process, timeout):
    """Waits for a process with piped output. One that takes too long is ended, and is an error."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            try:
                stdout, stderr = process.communicate(timeout=15)
            except subprocess.TimeoutExpired as stuck:
                stdout, stderr = (
                    (output or b"").decode(errors="replace")
                    for output in (stuck.stdout, stuck.stderr)
                )
            raise TimeoutError(
                f"The job took over {timeout} s.\n{stdout[-4000:]}\n{stderr[-8000:]}"
            ) from None
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextlib.contextmanager
def _children_beside(pid):
    """Puts this thread's new children in the PID namespace of `pid`.

    nsenter would fork to do that, and then a signal for the command would end nsenter instead.
    """

    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns failed")

    with Path("/proc/self/ns/pid").open() as ours, Path(f"/proc/{pid}/ns/pid").open() as theirs:
        enter(theirs)
        try:
            yield
        finally:
            enter(ours)


class Lab:
    hosts = tuple(f"n{number}" for number in range(1, 9))
    alias = "n1-alias"  # A second name of n1.
    absent = "absent"  # Has an address, at which nothing answers.
    second_port = 2222  # $SSH_CONNECTION ends in the port that was used.
    mpi = staticmethod(mpi)

    def __init__(self):
        if os.geteuid() != 0:
            raise LabError("The lab needs root, to make namespaces.")
        if missing := [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]:
            raise LabError(f"The lab needs {', '.join(missing)}. Run `make test-cluster`.")
        self._root = Path(tempfile.mkdtemp(prefix="lab-"))
        self.folder = self._root / "home"
        self.second_identity = self._root / "ssh/second"  # A login with it has LAB_IDENTITY=second.
        self.pbs = {"PATH": f"{FILES / 'pbs'}:{PATH}"}
        self._children = []
        self._residents = set()
        with tempfile.TemporaryFile("w+") as log:
            self._boot = subprocess.Popen(
                ["sh", "-c", BOOT, self._root, FILES / "boot.sh", *self.hosts],
                cwd=self._root,
                env={"PATH": SYSTEM_PATH},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                self._await_boot(log)
            except BaseException:
                self.close()
                raise

    def _await_boot(self, log):
        deadline = time.monotonic() + BOOT_TIMEOUT_S
        while self._boot.poll() is None and time.monotonic() < deadline:
            self._inits = {
                path.name: int(text)
                for path in self._root.glob("pids/*")
                if (text := path.read_text())
            }
            if len(self._inits) > len(self.hosts):
                idle = self.run(["sinfo", "-h", "-p", "general", "-t", "idle", "-o", "%D"]).stdout
                if idle.strip() == str(SLURM_NODES):
                    self._residents = {process.pid for process in self.processes(patience_s=0)}
                    return
            time.sleep(POLL_S)
        log.seek(0)
        logs = [log.read(), *(path.read_text()[-1000:] for path in self._root.glob("logs/*"))]
        raise LabError("\n".join(["The lab did not start.", *logs]))

    def close(self):
        self._boot.stdin.close()
        # A PID namespace lasts until its last process has been waited for.
        for child in self._children:
            child.wait()
        self._boot.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def popen(self, argv, on="head", env=None, cwd=None, **options):
        """Starts a command in a clean environment plus `env`. Output is piped, as text."""
        init = self._inits[on]
        environ = {
            "PATH": PATH,
            "HOME": self.folder,
            "USER": "root",
            "LANG": "C.UTF-8",
            "PYTHONPATH": SUPPORT,
            **(env or {}),
        }
        enter = [shutil.which("nsenter", path=SYSTEM_PATH), f"--target={init}"]
        enter += ["--mount", "--net", "--uts", "--ipc", "/usr/bin/env", "-C", cwd or self.folder]
        piped = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with _children_beside(init):
            child = subprocess.Popen(
                [str(word) for word in (*enter, *argv)],
                env={name: str(value) for name, value in environ.items()},
                **{**piped, "text": True, "errors": "replace", **options},
            )
        self._children.append(child)
        return child

    def run(self, argv, on="head", env=None, cwd=None, timeout=120):
        return finish(self.popen(argv, on, env, cwd), timeout)

    def processes(self, patience_s=5):
        """What runs in the lab besides its daemons. Gives processes that long to end first."""
        deadline = time.monotonic() + patience_s
        while (found := list(self._visitors())) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return found

    def _visitors(self):
        hosts = {Path(f"/proc/{pid}/ns/pid").readlink(): host for host, pid in self._inits.items()}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # It has just ended.
                host, pid = hosts.get((folder / "ns/pid").readlink()), int(folder.name)
                if host is None or pid in self._residents:
                    continue
                # A zombie has no command line.
                command = (folder / "cmdline").read_text(errors="replace").replace("\0", " ")
                if command and (folder / "comm").read_text().strip() not in DAEMONS:
                    yield Process(host, pid, command.strip())

    def sent_bytes(self, host):
        """How much the host has sent through eth0, headers included."""
        return int(self.run(["cat", "/sys/class/net/eth0/statistics/tx_bytes"], on=host).stdout)

    def _configure(self, *argv):
        if (result := self.run(argv)).returncode:
            raise LabError(f"`{' '.join(argv)}` failed: {result.stderr}")

    @contextlib.contextmanager
    def shaped(self, rate):
        """Limits what each of n1 to n8 sends to a rate in tc's units, such as "1gbit"."""
        bucket = ["tbf", "rate", rate, "burst", "512kb", "latency", "50ms"]
        with contextlib.ExitStack() as undo:
            for host in self.hosts:
                qdisc, link = ["tc", "-n", host, "qdisc"], ["dev", "eth0", "root"]
                self._configure(*qdisc, "add", *link, *bucket)
                undo.callback(self._configure, *qdisc, "delete", *link)
            yield

    @contextlib.contextmanager
    def cut(self, host):
        """Drops the host's packets at the switch. Nothing tells either side."""
        port = ["ip", "-n", "switch", "link", "set", f"to-{host}"]
        self._configure(*port, "nomaster")
        try:
            yield
        finally:
            self._configure(*port, "master", "bridge0")
            for each in self._inits:
                self._configure("ip", "-n", each, "neighbour", "flush", "all")


def main(argv):
    with Lab() as lab:
        streams = dict.fromkeys(["stdin", "stdout", "stderr"])
        return lab.popen(argv, cwd=Path.cwd(), **streams).wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["bash"]))
