#!/usr/bin/env python3
"""A stand-in for the mpiexec of HPE's PALS, with a subset of its flags.

MPICH's Hydra starts the ranks over ssh and serves PMI. Of Hydra's variables a rank sees only the
two that lead to that service, and with `--pmi none` not those. As on Aurora, no variable has the
world's size. LAB_PALS=polaris adds the PMI_ variables that Polaris has.
"""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

VERSION = "mpiexec version 1.8.0 revision stand-in"
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
AS_RANK = "--stand-in-rank"
BINDING = r"(verbose,)?(none|numa|socket|core|thread|depth|(list|mask):.+)|verbose"


def binding(text):
    if not re.fullmatch(BINDING, text):
        raise ValueError(text)
    return text


def variable(text):
    name, value = text.split("=", 1)
    return name, value


def parse(argv):
    parser = argparse.ArgumentParser(prog="mpiexec", allow_abbrev=False)
    flag, switch = parser.add_argument, argparse.BooleanOptionalAction
    flag("--version", action="version", version=VERSION)
    flag("-n", "-np", "--np", type=int, default=1)
    flag("-ppn", "--ppn", type=int)
    flag("-host", "--host", "-hosts", "--hosts", "-hostlist", "--hostlist", dest="hosts")
    flag("-f", "-hostfile", "--hostfile", type=Path, default=os.environ.get("PBS_NODEFILE"))
    flag("-wdir", "--wdir", default=str(Path.cwd()))
    flag("-env", "--env", type=variable, action="append", default=[])
    flag("-envlist", "--envlist")
    flag("-envall", "--envall", action="store_true", default=True)
    flag("-envnone", "--envnone", action="store_false", dest="envall")
    flag("-d", "--depth", type=int, default=1)
    flag("--pmi", choices=["cray", "pmix", "none"], default=os.environ.get("PALS_PMI", "pmix"))
    flag("--abort-on-failure", action=switch, default=True)
    # These have no effect here.
    flag("--cpu-bind", type=binding)
    flag("--transfer", action=switch)
    flag("--line-buffer", action=switch)
    flag("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("no executable")
    if ":" in options.command:
        parser.error('":" starts another program in PALS, which this stand-in does not do')
    return options


def place(options):
    """Each rank's host."""
    if options.hosts:
        hosts = options.hosts.split(",")
    else:
        hosts = options.hostfile.read_text().split() if options.hostfile else [socket.gethostname()]
    if not options.ppn:
        return [hosts[rank % len(hosts)] for rank in range(options.np)]
    slots = [host for host in dict.fromkeys(hosts) for _ in range(options.ppn)]
    if len(slots) < options.np:
        sys.exit("mpiexec: cannot place all ranks on the node list")
    return slots[: options.np]


def shared_variables(options):
    names = os.environ if options.envall else []
    if options.envlist:
        names = options.envlist.split(",")
    return {
        **{name: os.environ[name] for name in names if name in os.environ},
        **dict(options.env),
        "PALS_APID": str(uuid.uuid4()),
        "PALS_DEPTH": str(options.depth),
        "PALS_PMI": options.pmi,
    }


def launch(options, spool):
    hosts = place(options)
    job = {
        "hosts": hosts,
        "command": options.command,
        "cwd": options.wdir,
        "environ": shared_variables(options),
        "polaris": os.environ.get("LAB_PALS") == "polaris",
    }
    (spool / "job").write_text(json.dumps(job))
    (spool / "hosts").write_text("".join(f"{host}:1\n" for host in hosts))
    command = ["setpriv", "--pdeathsig", "KILL", Path(sys.prefix, "bin/mpiexec.hydra")]
    command += ["-launcher", "ssh", "-pmi-port", "-f", spool / "hosts", "-n", str(len(hosts))]
    command += ["-wdir", "/", sys.executable, Path(__file__).resolve(), AS_RANK, spool]
    hydra = subprocess.Popen(command, env={"PATH": os.defpath}, start_new_session=True)
    for number in FORWARDED:
        signal.signal(number, lambda number, _: hydra.send_signal(number))

    def failures():
        return [int(path.suffix[1:]) for path in spool.glob("failed.*")]

    while hydra.poll() is None and not (options.abort_on_failure and failures()):
        time.sleep(0.05)
    first = failures()
    hydra.terminate()
    hydra.wait()
    return max(first or failures(), default=hydra.returncode)


def rank_variables(job, rank):
    hosts = job["hosts"]
    host = hosts[rank]
    local_rank, local_size = hosts[:rank].count(host), hosts.count(host)
    variables = {
        "PALS_RANKID": rank,
        "PALS_LOCAL_RANKID": local_rank,
        "PALS_LOCAL_SIZE": local_size,
        "PALS_NODEID": list(dict.fromkeys(hosts)).index(host),
    }
    if job["environ"]["PALS_PMI"] != "none":
        variables |= {name: os.environ[name] for name in ("PMI_PORT", "PMI_ID")}
    if job["polaris"]:
        variables |= {"PMI_RANK": rank, "PMI_SIZE": len(hosts)}
        variables |= {"PMI_LOCAL_RANK": local_rank, "PMI_LOCAL_SIZE": local_size}
    return {name: str(value) for name, value in variables.items()}


def run_rank(spool):
    """Reports a failure through the spool folder, so that Hydra neither sees nor announces it."""
    job, rank = json.loads((spool / "job").read_text()), int(os.environ["PMI_ID"])
    for number in FORWARDED:
        signal.signal(number, lambda *_: None)  # Hydra signals the whole process group.
    environ = job["environ"] | rank_variables(job, rank)
    try:
        status = subprocess.call(job["command"], env=environ, cwd=job["cwd"])
    except OSError as error:
        print(error, file=sys.stderr)
        status = 127
    if status:
        ending = f"exited with code {status}" if status > 0 else f"died from signal {-status}"
        print(f"{job['hosts'][rank]}: rank {rank} {ending}", file=sys.stderr, flush=True)
        (spool / f"failed.{status if status > 0 else 128 - status}").touch()


if __name__ == "__main__":
    if sys.argv[1:2] == [AS_RANK]:
        run_rank(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory(prefix="pals-", dir=os.environ.get("HOME")) as folder:
            sys.exit(launch(parse(sys.argv[1:]), Path(folder)))
