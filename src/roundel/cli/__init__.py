"""The commands `roundel` and `horovodrun`."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import roundel
from roundel.cli import run
from roundel.cli.parser import Parser

__all__ = ["horovodrun", "main"]

_HOROVOD_VERSION = "0.28.1"  # The release whose interface `horovodrun` has.
_COMMANDS = {"run": run}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """The `roundel` command. Exits with its status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(
        prog="roundel",
        description="Data-parallel training. `roundel COMMAND --help` tells more.",
    )
    parser.add_argument("-v", "--version", action="version", version=roundel.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words[:1])
        parser.error("Give a command, as in `roundel run -np 2 python train.py`.")
    sys.exit(_COMMANDS[words[0]].main(words[1:], f"roundel {words[0]}", roundel.__version__))


def horovodrun(argv: Sequence[str] | None = None) -> NoReturn:
    """The `horovodrun` command, which is `roundel run`. Exits with its status."""
    sys.exit(run.main(sys.argv[1:] if argv is None else argv, "horovodrun", _HOROVOD_VERSION))
