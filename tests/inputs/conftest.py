import random
import socket

import pytest

from roundel.launch import names


@pytest.fixture
def dns(monkeypatch):
    """Stands in for the resolver: fill it with names and addresses. This host is `here.lab`."""
    table = {}

    def getaddrinfo(name, *_, **__):
        answer = table.get(name, table.get("*"))
        addresses = answer(name) if callable(answer) else answer
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, 0, 0, "", (address, 0)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "gethostname", lambda: "Here.lab")
    monkeypatch.setattr(names, "own_addresses", lambda _: ["203.0.113.5"])
    monkeypatch.setattr(names, "_resolver", names.Resolver())
    monkeypatch.setattr(names, "_PATIENCE_S", 60)
    return table


@pytest.fixture
def mutants():
    """Gives seeded copies of a text, each with a few pieces inserted, cut or repeated."""

    def make(text, pieces, count):
        rng = random.Random(len(text))
        pieces = [*pieces, *" \t\r\n\0\ufeff\xa0\x85\u2028²٣é'\"$`;\\-", "9" * 5000]
        for _ in range(count):
            mutant = text
            for _ in range(rng.randint(1, 4)):
                start = rng.randrange(len(mutant) + 1)
                end = start + rng.choice([0, 0, 1, 3, 12])
                middle = rng.choice([rng.choice(pieces)] * 3 + ["", mutant[start:end] * 2])
                mutant = mutant[:start] + middle + mutant[end:]
            yield mutant

    return make
