from concurrent.futures import ThreadPoolExecutor

import pytest

from roundel.core.rendezvous import Server, connect


class Ranks:
    """A real server, with threads for ranks."""

    def __init__(self, size):
        self.size = size
        self.server = Server(size)
        self._pool = ThreadPoolExecutor(size + 1)
        self._calls = []

    def join(self, rank, members=None, timeout_s=60, **overrides):
        environ = self.server.variables(rank) | overrides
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

    def make(size):
        made.append(Ranks(size))
        return made[-1]

    yield make
    for each in made:
        each.close()
