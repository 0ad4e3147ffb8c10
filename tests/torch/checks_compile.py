"""Operations inside `torch.compile(fullgraph=True)`, with the back end in $TEST_BACKEND."""

import copy
import os

import pytest
import torch
from torch_support import LAST, RANK, RANK_SUM, RANKS, SIZE, all_but_rank_0, close, normal, same

import roundel.torch as hvd
from roundel.torch._gradients import reduce_gradients


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend=os.environ["TEST_BACKEND"], **options)


def matches_eager(function, *shapes, **options):
    fast = compiled(function, **options)
    for shape in shapes:
        outcomes = []
        for version in (function, fast):
            tensor = normal(RANK, *shape).requires_grad_()
            results = version(tensor)
            sum((RANK + 1) * each.double().sin().sum() for each in results).backward()
            outcomes.append((results, tensor.grad))
        close(outcomes[1], outcomes[0])


def check_operations_that_keep_or_know_their_shapes():
    def function(x):
        return (
            hvd.allreduce(2 * x, name="named", op=hvd.Sum, prescale_factor=3) + 1,
            hvd.allreduce(x.sum(), compression=hvd.Compression.fp16),
            *hvd.grouped_allreduce([x.t(), (5 * x).long()]),
            hvd.broadcast(x, LAST),
            hvd.reducescatter(x, op=hvd.Sum).cos(),
            *hvd.grouped_reducescatter([x, x.t()], postscale_factor=0.5),
        )

    matches_eager(function, (5, 4), (7, 6))


def check_operations_whose_rows_depend_on_the_other_ranks():
    def function(x):
        return (
            hvd.allgather(x).cos(),
            *hvd.grouped_allgather([x[:1], 2 * x]),
            *hvd.alltoall(x, [(rank + RANK) % 2 for rank in RANKS]),
            hvd.alltoall(x[:SIZE]).sum(),
        )

    matches_eager(function, (SIZE + RANK, 3))


def check_dynamic_shapes_in_a_process_set():
    with all_but_rank_0() as members:
        if members.included():

            def function(x):
                options = {"process_set": members}
                return hvd.reducescatter(x, **options), hvd.broadcast(x, 1, **options)

            matches_eager(function, (5, 3), (8, 3), dynamic=True)


def check_in_place_and_asynchronous_forms():
    @compiled
    def function(x, weight):
        hvd.allreduce_(x[:, 0], op=hvd.Sum)
        hvd.broadcast_(weight, LAST)
        first = hvd.allreduce_async(x[:, 1], op=hvd.Max)
        second = hvd.grouped_allreduce_async_([x[:, 2]], op=hvd.Min)
        hvd.barrier()
        assert hvd.poll(first)
        return hvd.synchronize(first) + 1, second

    x, weight = torch.full((2, 4), RANK), torch.nn.Parameter(torch.full((2,), float(RANK)))
    highest, handle = function(x, weight)
    same(x, torch.tensor([[RANK_SUM, RANK, 0, RANK]] * 2))
    same(weight.detach(), torch.full((2,), float(LAST)))
    same(highest, torch.full((2,), SIZE))
    same(hvd.synchronize(handle), [torch.full((2,), 0)])


def check_unused_operations_stay_and_keep_their_order():
    def function(x):
        results = [hvd.allreduce(x + n, op=hvd.Sum) for n in range(4)]
        return results[3] - 2 * results[1]

    # The eager rank runs all four, in order, so anything else would pair the wrong ones.
    version = function if RANK == 0 else compiled(function)
    same(version(torch.zeros(2)), torch.full((2,), float(SIZE)))


def check_a_mismatch_in_keras_gradients_names_the_variable():
    def reduce(kernel, bias):
        return reduce_gradients(
            [kernel, None, bias],
            name="gradients",
            op=hvd.Sum,
            prescale_factor=1.0,
            postscale_factor=1.0,
            compression=hvd.Compression.none,
            process_set=hvd.global_process_set,
            groups=None,
            sparse_as_dense=False,
            labels=["kernel", "unused", "bias"],
        )

    for version in (reduce, compiled(reduce)):
        with pytest.raises(hvd.HorovodInternalError, match='shapes in "bias"'):
            version(torch.ones(1), torch.ones(2 + RANK))


def check_a_mismatch_keeps_its_type():
    with pytest.raises(hvd.HorovodInternalError, match="uneven"):
        compiled(lambda x: hvd.allreduce(x, name="uneven"))(torch.ones(2 + RANK))


def check_sync_batch_norm():
    eager = hvd.SyncBatchNorm(3).double()
    layer = copy.deepcopy(eager)
    outcomes = []
    for version, module in [(eager, eager), (compiled(layer), layer)]:
        x = normal(RANK, 4 + RANK, 3).requires_grad_()
        version(x).sin().sum().backward()
        outcomes.append((x.grad, module.weight.grad, module.state_dict()))
    close(outcomes[1], outcomes[0])


def check_operators_are_kept_out_of_cuda_graphs():
    for name in "collective", "gradients", "barrier":
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.roundel, name).default.tags
