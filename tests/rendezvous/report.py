"""A rank of a real job: joins in the ways that its arguments name, and prints where it was."""

import json
import os
import sys
import time

import numpy as np

import roundel.numpy as hvd
from roundel.core import world
from roundel.core.rendezvous.foreign import detect


def communicator(way):
    task = detect(os.environ)
    if way == "halves":
        return [rank for rank in reversed(range(task.size)) if rank % 2 == task.rank % 2]
    if way == "split":
        from mpi4py import MPI

        return MPI.COMM_WORLD.Split(task.rank % 2, -task.rank)
    if way == "without-1" and task.rank == 1:
        time.sleep(600)
    return None


for way in sys.argv[1:]:
    hvd.init(communicator(way))
    me = world.current.membership
    launcher_rank = me.launcher_ranks[hvd.rank()]
    total = int(hvd.allreduce(np.array([launcher_rank]), op=hvd.Sum)[0])
    place = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.cross_rank()]
    line = json.dumps([way, launcher_rank, me.launcher, me.host, me.address, *place, total])
    os.write(1, f"{line}\n".encode())
    hvd.shutdown()
