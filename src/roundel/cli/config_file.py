"""The YAML file of `--config-file`. A value goes through its flag's own check, as text."""

import argparse
import difflib
import os
import sys
from collections.abc import Iterator, Sequence

from roundel.cli.tuning import SWITCHES, VALUES, Switch, Value
from roundel.cluster.hosts import quote, read_lines
from roundel.launch.job import LaunchError

MAX_BYTES = 64 << 10

_CONTROLLERS = ("gloo", "mpi")
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_SETTINGS: dict[str, Value | Switch] = {each.key: each for each in VALUES if each.key}
_SETTINGS |= {each.key: each for each in SWITCHES}
_SECTIONS = {key.partition(".")[0] for key in _SETTINGS}
_KEYS = {"controller", *_SECTIONS, *_SETTINGS}


def apply(path: str | os.PathLike[str], namespace: argparse.Namespace) -> None:
    """Sets the options in `namespace` that no flag has set. Raises LaunchError with the line."""
    from roundel.cli.yaml_tree import Mistake  # Most jobs have no file, and need no PyYAML.

    def where(line: int) -> str:
        return f"{os.fspath(path)!r}, line {line + 1}"

    try:
        entries = list(_entries(read_lines(path, MAX_BYTES)))
    except Mistake as mistake:
        raise LaunchError(f"{where(mistake.line)}: {mistake}") from None
    except ValueError as error:
        raise LaunchError(str(error)) from None
    for key, line, text in entries:
        if text is not None:
            try:
                _set(namespace, key, text)
            except argparse.ArgumentTypeError as error:
                raise LaunchError(f"{where(line)}: {key} {error}") from None
    for key, line, _ in entries:
        if key not in _KEYS and (meant := _near_miss(key)):
            warning = f"Ignoring the unknown key {quote(key)}. Did you mean {meant!r}?"
            print(f"{where(line)}: {warning}", file=sys.stderr)


def _entries(lines: Sequence[str]) -> Iterator[tuple[str, int, str | None]]:
    """Each key with its section, as in `logging.level`; its line; and its value if it counts."""
    from roundel.cli.yaml_tree import Mistake, pairs, read, text_of

    first_lines: dict[str, int] = {}
    for top, top_line, top_node in read(lines):
        inner = pairs(top_node, top) if top in _SECTIONS else []
        named = [(f"{top}.{key}", line, node) for key, line, node in inner]
        for key, line, node in [(top, top_line, top_node), *named]:
            if key in first_lines and key in _KEYS:
                raise Mistake(line, f"{key} is given twice, first on line {first_lines[key] + 1}.")
            first_lines[key] = line
            if key not in _SECTIONS:
                yield key, line, text_of((key, line, node)) if key in _KEYS else None


def _near_miss(key: str) -> str | None:
    """A known key that is spelt much like this one, or that belongs in another section."""
    section = key.partition(".")[0] + "."
    own_last = sorted(_KEYS, key=lambda each: (each.startswith(section), each))
    by_name = {each.rpartition(".")[2]: each for each in own_last}
    close = difflib.get_close_matches(key.rpartition(".")[2], by_name, n=1, cutoff=0.8)
    return by_name[close[0]] if close else None


def _set(namespace: argparse.Namespace, key: str, text: str) -> None:
    if key == "controller":
        if text.lower() not in _CONTROLLERS:
            raise argparse.ArgumentTypeError(f"must be gloo or mpi, not {quote(text)}.")
        if not any(getattr(namespace, each, False) for each in _CONTROLLERS):
            setattr(namespace, text.lower(), True)
        return
    setting = _SETTINGS[key]
    if isinstance(setting, Value):
        value = setting.convert(text)
    elif text.lower() in _TRUE + _FALSE:
        value = int((text.lower() in _TRUE) != setting.inverted)
    else:
        raise argparse.ArgumentTypeError(f"must be true or false, not {quote(text)}.")
    if getattr(namespace, setting.variable, None) is None:
        setattr(namespace, setting.variable, value)
