"""Each misuse raises the type that Horovod's scripts expect, and the job goes on."""

import pytest
import torch
from torch_support import RANK, SIZE, all_but_rank_0, same

import roundel.torch as hvd

X = torch.ones(SIZE, 2)
EVERY_OPERATION = [
    hvd.allreduce,
    hvd.allreduce_,
    hvd.allreduce_async,
    hvd.allgather,
    hvd.alltoall,
    hvd.reducescatter,
    lambda tensor, **options: hvd.broadcast(tensor, SIZE - 1, **options),
    lambda tensor, **options: hvd.grouped_allreduce([X, tensor], **options),
]


def fails(error, function, *args, match=None, **kwargs):
    with pytest.raises(error, match=match):
        result = function(*args, **kwargs)
        if isinstance(result, int):
            hvd.synchronize(result)


def check_ranks_that_disagree():
    odd = RANK == 1
    for operation in EVERY_OPERATION:
        fails(hvd.HorovodInternalError, operation, torch.ones(SIZE, 2 + odd), name="w", match="w")
        fails(hvd.HorovodInternalError, operation, X.double() if odd else X.clone())
    fails(hvd.HorovodInternalError, hvd.broadcast, X, RANK)
    fails(hvd.HorovodInternalError, hvd.allreduce, X, op=hvd.Sum if odd else hvd.Max)
    fails(hvd.HorovodInternalError, hvd.allreduce, X, prescale_factor=1 + odd)
    fails(hvd.HorovodInternalError, hvd.allreduce, X, postscale_factor=1 + odd)
    sparse = torch.ones(2 + odd).to_sparse()
    fails(hvd.HorovodInternalError, hvd.sparse_allreduce_async(sparse, "sparse", hvd.Sum))
    same(hvd.allreduce(X), X)


def check_operations_that_a_join_fails():
    if RANK:
        for operation in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
            fails(hvd.HorovodInternalError, operation, X)
        fails(hvd.HorovodInternalError, hvd.broadcast, X, 1)
    hvd.join()


def check_a_name_in_flight():
    if RANK:
        hvd.barrier()
    first = hvd.allreduce_async(X, name="twice")
    if not RANK:
        with pytest.raises(ValueError, match="twice"):
            hvd.allreduce_async(X, name="twice")
        hvd.barrier()
    same(hvd.synchronize(first), X)


def check_bad_splits():
    ones = torch.ones(SIZE, dtype=torch.int32)
    for splits in ([1], [2] * SIZE, [-1] * SIZE, ones.float(), ones[None]):
        fails(ValueError, hvd.alltoall, X, splits, match="splits")
    for splits in ([0.5] * SIZE, 3):
        fails(ValueError, hvd.alltoall, X, splits, match="whole numbers")
    fails(ValueError, hvd.alltoall, torch.ones(SIZE + 1))


def check_strangers_to_a_process_set():
    unknown = hvd.ProcessSet([0])
    unknown.process_set_id = 99
    with all_but_rank_0() as members:
        for operation in EVERY_OPERATION:
            fails(ValueError, operation, X, process_set=unknown)
            fails(ValueError, operation, X, process_set=hvd.ProcessSet([0]))
            if RANK == 0:
                fails(ValueError, operation, X, process_set=members)
        fails(ValueError, hvd.broadcast, X, 0, process_set=members)
    fails(ValueError, hvd.broadcast, X, SIZE)


def check_bad_reductions():
    fails(hvd.HorovodInternalError, hvd.reducescatter, X, op=hvd.Max)
    fails(ValueError, hvd.reducescatter, torch.tensor(1.0))
    fails(ValueError, hvd.allreduce, X, average=True, op=hvd.Sum)
    fails(ValueError, hvd.allreduce, X, op="sum")
    fails(NotImplementedError, hvd.sparse_allreduce_async, X.to_sparse(), "sparse", hvd.Max)
    with all_but_rank_0() as members:
        fails(NotImplementedError, hvd.allreduce, X, op=hvd.Adasum, process_set=members)
    if SIZE == 3:
        fails(NotImplementedError, hvd.allreduce, X, op=hvd.Adasum)


def check_values_that_cannot_be_sent():
    for operation in EVERY_OPERATION:
        fails(ValueError, operation, torch.empty(SIZE, dtype=torch.float8_e5m2), match="float8")
        fails(ValueError, operation, X.numpy(), match="torch.Tensor")
        fails(ValueError, operation, X.to_sparse(), match="sparse_allreduce_async")
    fails(ValueError, hvd.grouped_allreduce, X, match="list of tensors")
    fails(ValueError, hvd.sparse_allreduce_async, X, "dense", hvd.Sum, match="COO")


def check_a_peer_that_has_shut_down_and_operations_before_init():
    hvd.barrier()
    if RANK:
        fails(hvd.HorovodInternalError, hvd.allreduce, X, match="shut down")
    hvd.shutdown()
    for operation in EVERY_OPERATION:
        fails(hvd.HorovodInternalError, operation, X, match="not been initialized")
    fails(hvd.HorovodInternalError, hvd.sparse_allreduce_async, X.to_sparse(), "s", hvd.Sum)
    fails(ValueError, hvd.rank)
    model = torch.nn.Linear(1, 1)
    repeated = [("same", parameter) for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    fails(ValueError, hvd.DistributedOptimizer, optimizer, repeated, match='"same"')
    hvd.init()
    same(hvd.allreduce(X), X)
