"""Lists of hosts, as in `-H a:2,b:4`."""

import re
import socket

from roundel.launch.job import LaunchError

ONE_HOST = "this release runs on one host"
NO_ELASTIC = "this release has no elastic mode"

_ENTRY = re.compile(r"(?P<name>[\w.-]+)(:(?P<slots>\d{1,9}))?", re.ASCII)
_LOOPBACK = re.compile(r"localhost(\.localdomain)?|127(\.\d{1,3}){3}")


def check_hosts(hosts: str, size: int) -> None:
    """Raises LaunchError unless `hosts` names only this host, with room for `size` ranks."""
    slots = 0
    for entry in hosts.split(","):
        match = _ENTRY.fullmatch(entry.strip())
        if match is None:
            raise LaunchError(f"Hosts must look like localhost:4, not {entry!r}.")
        if not _is_this_host(match["name"].lower()):
            raise LaunchError(f"Can't start ranks on {match['name']!r}: {ONE_HOST}, localhost.")
        slots += int(match["slots"] or 1)
    if slots < size:
        raise LaunchError(f"{size} processes need {size} slots, but {hosts!r} has {slots}.")


def _is_this_host(name: str) -> bool:
    own = socket.gethostname().lower()
    return name in (own, own.partition(".")[0]) or _LOOPBACK.fullmatch(name) is not None
