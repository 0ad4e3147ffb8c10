"""Which names mean the same host, and which mean this one."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterable, Sequence

from roundel.cluster.hosts import ip_address
from roundel.core.rendezvous import own_addresses

_PATIENCE_S = 3.0
_THREADS = 64
_HERE = "<this host>"
_LOCAL_NAMES = ("localhost", "localhost.localdomain")


class Resolver:
    """Looks names up side by side, and does without those that take too long."""

    def __init__(self) -> None:
        self._known: dict[str, frozenset[str]] = {}
        self._threads: list[threading.Thread] = []

    def look_up(self, names: Iterable[str]) -> None:
        todo: queue.SimpleQueue[str] = queue.SimpleQueue()
        for name in names:
            todo.put(name)
        # While an earlier question hangs, another would only wait as long again.
        if any(thread.is_alive() for thread in self._threads):
            return
        deadline = time.monotonic() + _PATIENCE_S
        # Daemons, since nothing interrupts getaddrinfo and a pool would wait for it at exit.
        self._threads = [
            threading.Thread(target=self._work, args=(todo, deadline), daemon=True)
            for _ in range(min(_THREADS, todo.qsize()))
        ]
        for thread in self._threads:
            thread.start()
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def knows(self, name: str) -> bool:
        return name in self._known

    def addresses(self, name: str) -> frozenset[str]:
        return self._known.get(name, frozenset())

    def _work(self, todo: "queue.SimpleQueue[str]", deadline: float) -> None:
        with contextlib.suppress(queue.Empty):
            while time.monotonic() < deadline:
                name = todo.get_nowait()
                try:
                    answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                except (OSError, UnicodeError):  # It may still be a name in ssh's configuration.
                    answers = []
                self._known[name] = frozenset(str(answer[4][0]) for answer in answers)


_resolver = Resolver()


def is_this_host(name: str) -> bool:
    """Whether a host name or an address means the machine that this process runs on."""
    name = _plain(name)
    if _needs_lookup(name) and not _resolver.knows(name):
        _resolver.look_up([name])
    return _HERE in _marks(name, own_addresses({}))


def identify(names: Sequence[str]) -> dict[str, str]:
    """For each name, a key that it shares with the other names of its host."""
    plain = {name: _plain(name) for name in names}
    distinct = list(dict.fromkeys(plain.values()))
    if len(distinct) == 1:
        return plain
    _resolver.look_up(filter(_needs_lookup, distinct))
    own = own_addresses({})
    marks = {name: _marks(name, own) for name in distinct}
    parent: dict[str, str] = {}

    def find(key: str) -> str:
        while key in parent:
            key = parent[key]
        return key

    def join(one: str, other: str) -> None:
        if find(one) != find(other):
            parent[find(other)] = find(one)

    full_names: dict[str, list[str]] = {}
    for name in distinct:
        for mark in marks[name]:
            join(mark, name)
        if "." in name and not ip_address(name):
            full_names.setdefault(name.partition(".")[0], []).append(name)
    # Where the addresses can't decide, `a` is `a.example.org`, unless there is another `a.*`.
    for short, (full, *others) in full_names.items():
        if short in marks and not others and not (marks[short] and marks[full]):
            join(short, full)
    return {name: find(key) for name, key in plain.items()}


def _plain(name: str) -> str:
    return str(ip_address(name) or name.lower().removesuffix("."))


def _is_own_name(name: str) -> bool:
    own = socket.gethostname().lower()
    return name in (*_LOCAL_NAMES, own, own.partition(".")[0])


def _needs_lookup(name: str) -> bool:
    return not (_is_own_name(name) or ip_address(name))


def _marks(name: str, own: list[str]) -> frozenset[str]:
    """What two names have in common if they mean one host."""
    addresses = frozenset([name]) if ip_address(name) else _resolver.addresses(name)
    if _is_own_name(name) or any(each in own or _is_always_here(each) for each in addresses):
        return frozenset([_HERE])
    return addresses


def _is_always_here(text: str) -> bool:
    """People use the rest of 127.0.0.0/8 for containers and tunnels, which ssh must reach."""
    return text in ("127.0.0.1", "127.0.1.1", "::1", "0.0.0.0", "::")  # Debian uses the second.
