"""What both ends of a rendezvous share. Each message is one JSON object in one packet.

server: {"challenge"}
rank:   {"proof", "challenge"}
server: {"proof"}
rank:   {"kind": "join", "version", "rank", "members", "cpus"}
rank:   {"kind": "timeout", "seconds"}, if it tires of waiting
server: {"cores"} with the segment's descriptor, or {"error"}
rank:   {"kind": "leave"}, when it closes its membership
"""

import array
import contextlib
import hmac
import json
import operator
import os
import socket
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

MAX_RANKS = 1024
MAX_MESSAGE_BYTES = 64 * 1024
_MAX_BRACKETS = 16  # Bounds nesting, so that parsing can't exhaust the stack.

Message = dict[str, Any]


class ProtocolError(Exception):
    """The other end sent something that no Roundel would."""


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def abstract_address(name: str) -> bytes:
    return b"\0" + os.fsencode(name)


def new_token() -> str:
    return os.urandom(16).hex()


def proof(secret: str, role: str, challenge: object) -> str:
    """The role keeps one end's answer from being replayed as the other's."""
    if not (isinstance(challenge, str) and challenge.isascii()):
        raise ProtocolError("no challenge")
    return hmac.new(os.fsencode(secret), f"{role} {challenge}".encode(), "sha256").hexdigest()


def proves(message: Message, secret: str, role: str, challenge: str) -> bool:
    given = message.get("proof")
    expected = proof(secret, role, challenge)
    return isinstance(given, str) and given.isascii() and hmac.compare_digest(given, expected)


def send(connection: socket.socket, message: Mapping[str, object], fd: int | None = None) -> None:
    rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
    connection.sendmsg([json.dumps(message).encode()], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, fds: list[int] | None = None) -> Message:
    """Raises EOFError at the end. Descriptors are added to `fds`, and dropped without it."""
    room = 0 if fds is None else socket.CMSG_LEN(array.array("i").itemsize)
    data, rights, _, _ = connection.recvmsg(MAX_MESSAGE_BYTES + 1, room, socket.MSG_CMSG_CLOEXEC)
    if fds is not None:
        fds.extend(fd for _, _, packed in rights for fd in array.array("i", packed))
    if not data:
        raise EOFError("the connection was closed")
    return decode(data)


def decode(data: bytes) -> Message:
    if len(data) > MAX_MESSAGE_BYTES or data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
        raise ProtocolError("a message is too large")
    with contextlib.suppress(ValueError):
        if isinstance(message := json.loads(data.decode()), dict):
            return message
    raise ProtocolError("a message is not a JSON object")


def check_members(members: Iterable[Any] | None, rank: int, size: int) -> tuple[int, ...]:
    """The launcher ranks of the world that `rank` asks for. Raises ValueError for a bad list."""
    if members is None:
        return tuple(range(size))
    try:
        ranks = tuple(operator.index(member) for member in members)
    except TypeError:
        raise ValueError(f"init: comm must be a list of ranks, not {members!r}.") from None
    if strangers := [member for member in ranks if not 0 <= member < size]:
        raise ValueError(
            f"init: comm names rank {strangers[0]}, but the job has only {name_ranks(range(size))}."
        )
    if len(set(ranks)) < len(ranks):
        raise ValueError(f"init: comm names rank {max(ranks, key=ranks.count)} more than once.")
    if rank not in ranks:
        raise ValueError(
            f"init: comm is {list(ranks)}, which leaves out the caller, rank {rank}. "
            "Each rank must pass the list of the world that it belongs to."
        )
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)


def new_segment() -> int:
    """An empty file in memory. It has no name, so a kill leaves nothing behind."""
    # Pythons built on glibc 2.17 lack the function, and old kernels the call.
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("roundel")
    path = f"/dev/shm/roundel-{new_token()}"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)  # noqa: PTH108
    return fd
