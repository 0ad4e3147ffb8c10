from concurrent.futures import ThreadPoolExecutor

import pytest

from roundel.core.rendezvous import Server, connect


class Ranks:
    """A real server, with threads for ranks. `hosts` has a letter for each rank's pretend host.

    `remote` ranks call the server over TCP, as they would from another machine.
    """

    def __init__(self, size, hosts=(), remote=False):
        self.size, self._hosts, self._remote = size, hosts, remote
        self.server = Server(size, ["127.0.0.1"] if remote else [], hosts)
        self._pool = ThreadPoolExecutor(size + 1)
        self._calls = []

    def variables(self, rank):
        variables = self.server.variables(rank)
        if self._hosts:
            variables["ROUNDEL_PRETEND_HOST"] = self._hosts[rank]
        if self._remote:
            variables["ROUNDEL_RENDEZVOUS"] = self.server.ticket.endpoints[1]
        return variables

    def join(self, rank, members=None, timeout_s=60, **overrides):
        environ = self.variables(rank) | overrides
        self._calls.append(self._pool.submit(connect, members, timeout_s, environ))
        return self._calls[-1]

    def join_all(self):
        return [call.result() for call in [self.join(rank) for rank in range(self.size)]]

    def close(self):
        self.server.close()
        for call in self._calls:
            if call.exception() is None:
                call.result().close()
        self._pool.shutdown()


@pytest.fixture
def ranks():
    made = []

    def make(size, **options):
        made.append(Ranks(size, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
