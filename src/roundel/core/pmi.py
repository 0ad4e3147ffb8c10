"""Keeps MPICH's start within the lines that Slurm's pmi2 plugin can read.

The plugin offers values of 1024 bytes, but reads no line longer than that. MPICH on UCX fills such
values with whatever follows its address in memory, which after a large import doesn't compress. The
start then hangs or aborts.
"""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterator

_OFFERED, _SAFE = b"vallen_max=1024", b"vallen_max=768"


@contextlib.contextmanager
def shorter_values(fd: int) -> Iterator[None]:
    """Stands between MPI and the plugin at `fd` meanwhile, and lowers the offer."""
    inner, outer = socket.socketpair()
    with inner, outer, socket.socket(fileno=os.dup(fd)) as plugin:
        relay = threading.Thread(target=_relay, args=(outer, plugin), daemon=True)
        os.dup2(inner.fileno(), fd)
        relay.start()
        try:
            yield
        finally:
            os.dup2(plugin.fileno(), fd)
            inner.shutdown(socket.SHUT_WR)
            relay.join()


def _relay(library: socket.socket, plugin: socket.socket) -> None:
    other = {library.fileno(): plugin, plugin.fileno(): library}
    poll = select.poll()
    for fd in other:
        poll.register(fd, select.POLLIN)
    with contextlib.suppress(OSError):
        while data := os.read(fd := poll.poll()[0][0], 1 << 16):
            other[fd].sendall(data.replace(_OFFERED, _SAFE))
    library.shutdown(socket.SHUT_RDWR)
