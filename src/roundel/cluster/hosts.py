"""A host of a job, and the files that list hosts or settings."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass

MAX_HOSTS = 100_000
MAX_SLOTS = 100_000

# No leading dash and no shell syntax: a name is safe as a word of any command.
_NAME = re.compile(r"\w[\w-]*(\.\w[\w-]*)*\.?", re.ASCII)
_USER = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)
_ADDRESS = re.compile(r"[0-9A-Fa-f:.]+(%\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Host:
    """`name` is a host name or an IP address, without brackets. `user` is from `user@name`."""

    name: str
    slots: int
    user: str | None = None

    def __post_init__(self) -> None:
        if not _is_name(self.name):
            raise ValueError(f"{quote(self.name)} is not a host name or an IP address.")
        if self.user is not None and not _USER.fullmatch(self.user):
            raise ValueError(f"{quote(self.user)} is not a user name.")

    @property
    def login(self) -> str:
        """The destination to give ssh."""
        return f"{self.user}@{self.name}" if self.user else self.name


def ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name) if _ADDRESS.fullmatch(name) else None
    except ValueError:
        return None


def _is_name(name: str) -> bool:
    if len(name) > 253:
        return False
    # The C library would read `4` as 0.0.0.4, and `10.0.0.010` as 10.0.0.8.
    if ":" in name or name.rstrip(".").rpartition(".")[2].isdigit():
        return ip_address(name) is not None
    return _NAME.fullmatch(name) is not None


def read_slots(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) > MAX_SLOTS:
        raise ValueError(f"Slots must be a whole number up to {MAX_SLOTS}, not {quote(text)}.")
    return int(text)


def quote(text: str) -> str:
    """The user's text, fit for a message of one line."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def read_lines(path: str | os.PathLike[str], limit_bytes: int) -> list[str]:
    """The lines of a file in UTF-8, -16 or -32. Bytes that make no sense become U+FFFD."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 - Path would read "" as ".".
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ValueError(f"Can't read {os.fspath(path)!r}: {error.strerror}.") from None
    if len(data) > limit_bytes:
        raise ValueError(f"{os.fspath(path)!r} is larger than the limit of {limit_bytes} bytes.")
    return re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "replace"))
