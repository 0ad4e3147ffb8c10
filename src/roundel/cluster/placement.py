"""A fair share of one host's cores and threads for each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from roundel.cluster.topology import Core

# These libraries follow OMP_NUM_THREADS, unless a variable of their own overrides it.
_OPENMP_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS")
_OTHER_THREADS = ("TF_NUM_INTRAOP_THREADS",)


@dataclass(frozen=True)
class Placement:
    """`cpus` has an entry per rank, which is empty when the rank isn't bound.

    All ranks get the same number of `threads`. The slowest sets the pace anyway, and a sum that is
    split over more threads rounds differently, which would let the replicas drift apart.
    """

    cpus: list[tuple[int, ...]]
    threads: int


def place(ranks: int, cores: Sequence[Core], quota: int, bind: bool = True) -> Placement:
    """Shares out `cores`, of which `quota` may run at once."""
    threads = max(1, min(len(cores), quota) // ranks)
    if not bind or ranks > len(cores):
        return Placement([()] * ranks, threads)
    shares = _share(ranks, cores)
    cpus = [tuple(sorted(cpu for core in share for cpu in core.cpus)) for share in shares]
    return Placement(cpus, min(threads, *map(len, shares)))


def thread_variables(threads: int, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that size the libraries' thread pools, less any that would undo the user's."""
    names = _OTHER_THREADS + (() if environ.get("OMP_NUM_THREADS") else _OPENMP_THREADS)
    return {name: str(threads) for name in names if not environ.get(name)}


def _share(ranks: int, cores: Sequence[Core]) -> list[Sequence[Core]]:
    sockets = [list(group) for _, group in groupby(cores, key=lambda core: core.socket)]
    if ranks < len(sockets):
        return _split(cores, ranks)
    tenants = [0] * len(sockets)
    for _ in range(ranks):
        roomiest = max(range(len(sockets)), key=lambda i: len(sockets[i]) / (tenants[i] + 1))
        tenants[roomiest] += 1
    return [share for i, socket in enumerate(sockets) for share in _split(socket, tenants[i])]


def _split(cores: Sequence[Core], parts: int) -> list[Sequence[Core]]:
    return [cores[len(cores) * i // parts : len(cores) * (i + 1) // parts] for i in range(parts)]
