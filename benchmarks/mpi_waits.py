"""Compares the two ways in which the MPI transport waits. It needs root, for the lab."""

import sys
import threading
import time
from pathlib import Path

import numpy as np

REPEATS = 12
WORK = {
    "idle": lambda: time.sleep(0.01),
    "numpy": lambda values=np.ones(200_000, "f4"): np.sin(values),  # noqa: B008
    "python": lambda: sum(range(1000)),
}


def measure(work, naps):
    """The time and the CPU time of a 4 MiB allreduce, in ms, while the main thread does `work`."""
    from mpi4py import MPI

    from roundel.core.transports.mpi import _Transport

    comm, values, times = MPI.COMM_WORLD, np.zeros(1 << 20, "f4"), []
    call = _Transport(comm, naps).call

    def carry():
        for _ in range(REPEATS):
            wall, cpu = time.perf_counter(), time.thread_time()
            call(comm, "allreduce", MPI.IN_PLACE, values)
            times.append((time.perf_counter() - wall, time.thread_time() - cpu))

    thread = threading.Thread(target=carry)
    thread.start()
    while thread.is_alive():
        work()
    return comm.rank, *np.median(times, axis=0) * 1000


def rank_main(work):
    for naps in (False, True):
        rank, wall, cpu = measure(WORK[work], naps)
        if rank == 0:
            print(f"{'naps' if naps else 'blocking'} {wall:.1f} ms ({cpu:.1f} of CPU)", end="  ")


def main():
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
    from lab import Lab

    def compare(case, size, work):
        for name in ("mpich", "openmpi"):
            env = {**lab.mpi(name), "OMPI_MCA_mpi_yield_when_idle": "0"}
            mpiexec = ["mpiexec", "-n", size, "-host", ",".join(lab.hosts[:size])]
            command = [
                *mpiexec,
                "--bind-to",
                "none",
                sys.executable,
                Path(__file__).resolve(),
                work,
            ]
            job = lab.run(command, env=env)
            print(f"{case:<24}{name:<9}{job.stdout}{job.stderr}")

    with Lab() as lab:
        for work in WORK:
            compare(f"main thread: {work}", 2, work)
        compare("4 ranks", 4, "idle")
        with lab.shaped("1gbit"):
            compare("1 Gbit/s", 2, "idle")


if __name__ == "__main__":
    rank_main(sys.argv[1]) if sys.argv[1:] else main()
