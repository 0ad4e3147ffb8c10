"""Which machine this is, its addresses, and sockets on them.

An endpoint is text: "ADDRESS:PORT", or the name of an abstract Unix socket.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from roundel.core.rendezvous.protocol import new_token
from roundel.core.settings import Settings, Variables

LOOPBACK = "127.0.0.1"
_MOST_ADDRESSES = 16
_BACKLOG = 65535  # The kernel lowers it to net.core.somaxconn.
_IFF_UP_AND_RUNNING = 0x41
# Where the address lies in a sockaddr_in and a sockaddr_in6.
_ADDRESS_BYTES = {socket.AF_INET.value: (4, 4), socket.AF_INET6.value: (8, 16)}


def machine() -> str:
    """Equal for processes that can share memory through an abstract socket, whatever names say."""
    parts = []
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with contextlib.suppress(OSError):
        parts.append(str(Path("/proc/self/ns/net").stat().st_ino))
    return " ".join(parts)


def own_addresses(environ: Mapping[str, str]) -> list[str]:
    """Those at which other hosts might reach this one, IPv4 first. It sends no packet."""
    found = sorted(_interfaces(), key=lambda each: each[1].version)
    if names := Settings.read(environ).gloo_interfaces:
        chosen = [ip for name in names for owner, ip in found if owner == name]
        if not chosen:
            usable = ", ".join(dict.fromkeys(name for name, _ in found))
            raise Variables(environ).error(
                "GLOO_IFACE", f"one of {socket.gethostname()}'s ({usable})"
            )
    else:
        chosen = [ip for _, ip in found if not ip.is_loopback]
    return [*dict.fromkeys(map(str, chosen))][:_MOST_ADDRESSES] or [LOOPBACK]


class _Interface(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interfaces() -> Iterator[tuple[str, ipaddress.IPv4Address | ipaddress.IPv6Address]]:
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "can't list the network interfaces")
    try:
        pointer = first.value
        while pointer:
            entry = _Interface.from_address(pointer)
            pointer = entry.next
            family = entry.address and ctypes.c_ushort.from_address(entry.address).value
            if family in _ADDRESS_BYTES and not ~entry.flags & _IFF_UP_AND_RUNNING:
                offset, count = _ADDRESS_BYTES[family]
                ip = ipaddress.ip_address(ctypes.string_at(entry.address + offset, count))
                if not (ip.version == 6 and ip.is_link_local):  # Useless without its interface.
                    yield os.fsdecode(entry.name), ip
    finally:
        libc.freeifaddrs(first)


def listen_locally() -> socket.socket:
    return _listen(socket.AF_UNIX, f"\0roundel-{new_token()}")


def listen_on(addresses: Iterable[str]) -> list[socket.socket]:
    """On a free port of each address that allows it. Raises OSError if none does."""
    listeners, failure = [], None
    for address in addresses:
        try:
            listeners.append(_listen(*parse(f"{address}:0")))
        except OSError as error:
            failure = OSError(error.errno, f"can't listen on {address}: {error.strerror}")
    if failure and not listeners:
        raise failure
    return listeners


def _listen(family: int, address: Any) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM)
    try:
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


def endpoint_of(connection: socket.socket) -> str:
    """Of the socket's own end."""
    name = connection.getsockname()
    return os.fsdecode(name[1:]) if isinstance(name, bytes) else f"{name[0]}:{name[1]}"


def address_of(endpoint: str) -> str:
    """Empty for a Unix socket."""
    return endpoint.rpartition(":")[0]


def parse(endpoint: str) -> tuple[int, Any]:
    """A socket's family and address. Raises ValueError; it never asks a name server."""
    address, _, port = endpoint.rpartition(":")
    if not address:
        return socket.AF_UNIX, f"\0{endpoint}"
    if not 0 <= int(port) < 1 << 16:
        raise ValueError(f"{port} is no port")
    version = ipaddress.ip_address(address).version
    return (socket.AF_INET if version == 4 else socket.AF_INET6), (address, int(port))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
