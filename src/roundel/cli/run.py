"""Run a command as the ranks of one job."""

import argparse
import contextlib
import os
import re
import select
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from roundel.cli import tuning
from roundel.cli.parser import Parser, number
from roundel.core.rendezvous import MAX_RANKS
from roundel.core.settings import SettingError
from roundel.launch.hosts import NO_ELASTIC, ONE_HOST, check_hosts
from roundel.launch.job import Failure, Job, LaunchError
from roundel.launch.supervisor import Supervisor

# Horovod's flags that make no difference on one host.
IDLE_SWITCHES = ("--disable-cache", "--tcp")
IDLE_VALUES = (
    "-p --ssh-port",
    "-i --ssh-identity-file",
    "--network-interface",
    "--network-interfaces",
    "--mpi-args",
    "--binding-args",
)
REFUSED = {
    "-hostfile --hostfile": ONE_HOST,
    "--jsrun": ONE_HOST,
    "--host-discovery-script": NO_ELASTIC,
    "--min-np --min-num-proc": NO_ELASTIC,
    "--max-np --max-num-proc": NO_ELASTIC,
    "--slots-per-host": NO_ELASTIC,
    "--elastic-timeout": NO_ELASTIC,
    "--reset-limit": NO_ELASTIC,
    "--blacklist-cooldown-range": NO_ELASTIC,
    "--config-file": "this release reads no configuration file; give its settings as flags",
    "-cb --check-build": "this release lacks it; Roundel is built against no framework",
}

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)


def main(words: Sequence[str], prog: str, version: str) -> int:
    parser = _parser(prog, version)
    options = parser.parse_with_command(words)
    if options.mpi_args or options.binding_args:
        _report(f"{prog}: No mpirun is used, so --mpi-args and --binding-args have no effect.")
    try:
        supervisor = Supervisor(_job(options))
        with _interrupts_go_to(supervisor):
            outcome = supervisor.run()
    except (LaunchError, SettingError) as error:
        parser.error(str(error))
    if outcome is None:
        return 0
    if isinstance(outcome, Failure):
        _report(f"{prog}: {outcome}")
        return 1
    # A reader that has stopped reading must not keep the launcher from obeying the signal.
    if outcome.signal != signal.SIGPIPE and _stderr_has_room():
        _report(f"{prog}: The job was ended by {outcome.signal.name}.")
    return 128 + outcome.signal


def _parser(prog: str, version: str) -> Parser:
    parser = Parser(prog=prog, usage="%(prog)s -np N [flags] command ...", description=__doc__)
    add = parser.add_argument
    add("-v", "--version", action="version", version=version)
    add("-np", "--num-proc", type=number(int, 1, MAX_RANKS), metavar="N", help="how many ranks")
    add("-H", "--hosts", metavar="localhost:N", help="this host, and its number of slots")
    add("--no-bind", action="store_true", help="let every rank run on every core")
    add("--no-prefix", action="store_true", help="leave the rank out of each line of output")
    add("--check", action="store_true", help="check at every step that the replicas agree")
    add("--verbose", action="store_true", help="show each rank's cores and threads")
    add("--output-filename", metavar="DIR", help="also write output to DIR/rank.N/")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        dest="timestamps",
        help="put the time before each line",
    )
    controllers = parser.add_mutually_exclusive_group()
    for flag in ("--gloo", "--mpi"):
        controllers.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in IDLE_SWITCHES:
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flags in IDLE_VALUES:
        add(*flags.split(), help=argparse.SUPPRESS)
    for flags, reason in REFUSED.items():
        parser.refuse(*flags.split(), reason=reason)
    tuning.add_flags(parser)
    return parser


def _job(options: argparse.Namespace) -> Job:
    environ = dict(os.environ)
    command = list(options.command)
    while command and (assignment := _ASSIGNMENT.fullmatch(command[0])):
        environ[assignment[1]] = assignment[2]
        del command[0]
    if options.num_proc is None:
        raise LaunchError("Give the number of processes before the command, as in `-np 2`.")
    if not command or not command[0]:
        raise LaunchError("Give a command to run, as in `-np 2 python train.py`.")
    if options.hosts is not None:
        check_hosts(options.hosts, options.num_proc)
    tuning.set_variables(options, environ)
    if options.check:
        environ["ROUNDEL_CHECK"] = "1"
    return Job(
        command,
        options.num_proc,
        environ,
        bind=not options.no_bind,
        prefixes=not options.no_prefix,
        timestamps=options.timestamps,
        output_dir=Path(options.output_filename) if options.output_filename else None,
        verbose=options.verbose,
    )


@contextlib.contextmanager
def _interrupts_go_to(supervisor: Supervisor) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(each, lambda received, _: supervisor.interrupt(received))
            stack.callback(signal.signal, each, before)
        yield


def _stderr_has_room() -> bool:
    poller = select.poll()
    poller.register(2, select.POLLOUT)
    return bool(poller.poll(0))


def _report(text: str) -> None:
    with contextlib.suppress(OSError):  # The stream may be closed; the status still tells.
        os.write(2, os.fsencode(text + "\n"))
