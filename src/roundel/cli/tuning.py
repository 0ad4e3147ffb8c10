"""The flags of `roundel run` that do nothing but set a variable for the ranks."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

from roundel.cli.parser import Parser, number
from roundel.core.settings import LOG_LEVELS
from roundel.launch.environment import set_variable

_COUNT, _AMOUNT = number(int), number(float)


def _mebibytes(text: str) -> int:
    return int(number(float, 0, 1 << 30)(text) * (1 << 20))


def _log_level(text: str) -> str:
    if text.upper() not in LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(LOG_LEVELS)}, not {text!r}.")
    return text.upper()


@dataclass(frozen=True)
class Value:
    """A flag with a value. One without `help` is accepted for Horovod's sake, and has no effect."""

    flag: str
    variable: str
    convert: Callable[[str], object]
    help: str = argparse.SUPPRESS


@dataclass(frozen=True)
class Switch:
    """The flags in `on` set the variable to 1, and those in `off` to 0."""

    on: str
    off: str
    variable: str
    help: str = argparse.SUPPRESS


VALUES = (
    Value("--start-timeout", "START_TIMEOUT", _AMOUNT, "seconds that init waits for other ranks"),
    Value("--cycle-time-ms", "CYCLE_TIME", _AMOUNT, "hold operations this long, to batch them"),
    Value("--timeline-filename", "TIMELINE", str, "write a timeline to this file"),
    Value(
        "--stall-check-warning-time-seconds",
        "STALL_CHECK_TIME_SECONDS",
        _AMOUNT,
        "warn when ranks have waited this long for others",
    ),
    Value(
        "--stall-check-shutdown-time-seconds",
        "STALL_SHUTDOWN_TIME_SECONDS",
        _AMOUNT,
        "fail when ranks have waited this long for others",
    ),
    Value("--log-level", "LOG_LEVEL", _log_level, ", ".join(LOG_LEVELS)),
    Value("--fusion-threshold-mb", "FUSION_THRESHOLD", _mebibytes),
    Value("--cache-capacity", "CACHE_CAPACITY", _COUNT),
    Value("--autotune-log-file", "AUTOTUNE_LOG", str),
    Value("--autotune-warmup-samples", "AUTOTUNE_WARMUP_SAMPLES", _COUNT),
    Value("--autotune-steps-per-sample", "AUTOTUNE_STEPS_PER_SAMPLE", _COUNT),
    Value("--autotune-bayes-opt-max-samples", "AUTOTUNE_BAYES_OPT_MAX_SAMPLES", _COUNT),
    Value(
        "--autotune-gaussian-process-noise", "AUTOTUNE_GAUSSIAN_PROCESS_NOISE", number(float, 0, 1)
    ),
    Value("--num-nccl-streams", "NUM_NCCL_STREAMS", _COUNT),
    Value("--thread-affinity", "THREAD_AFFINITY", str),
    Value("--gloo-timeout-seconds", "GLOO_TIMEOUT_SECONDS", _AMOUNT),
)

SWITCHES = (
    Switch(
        "--timeline-mark-cycles",
        "--no-timeline-mark-cycles",
        "TIMELINE_MARK_CYCLES",
        "mark the engine's rounds in the timeline",
    ),
    Switch("--no-stall-check", "--stall-check", "STALL_CHECK_DISABLE", "don't look for stalls"),
    Switch(
        "--log-without-timestamp --log-hide-timestamp",
        "--log-with-timestamp --no-log-hide-timestamp",
        "LOG_HIDE_TIME",
        "leave the time out of log lines",
    ),
    Switch("--hierarchical-allreduce", "--no-hierarchical-allreduce", "HIERARCHICAL_ALLREDUCE"),
    Switch("--hierarchical-allgather", "--no-hierarchical-allgather", "HIERARCHICAL_ALLGATHER"),
    Switch("--torus-allreduce", "--no-torus-allreduce", "TORUS_ALLREDUCE"),
    Switch("--autotune", "--no-autotune", "AUTOTUNE"),
    Switch("--mpi-threads-disable", "--no-mpi-threads-disable", "MPI_THREADS_DISABLE"),
)


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group("settings")
    for value in VALUES:
        group.add_argument(
            value.flag, dest=value.variable, type=value.convert, metavar="X", help=value.help
        )
    for switch in SWITCHES:
        for flags, state, text in ((switch.on, 1, switch.help), (switch.off, 0, argparse.SUPPRESS)):
            group.add_argument(
                *flags.split(), dest=switch.variable, action="store_const", const=state, help=text
            )


def set_variables(options: argparse.Namespace, environ: dict[str, str]) -> None:
    for name in [each.variable for each in VALUES] + [each.variable for each in SWITCHES]:
        if (value := getattr(options, name)) is not None:
            set_variable(environ, name, value)
