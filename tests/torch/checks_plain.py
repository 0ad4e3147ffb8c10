"""The short way for plain tensors: when it is taken, and that it is one with the general way."""

import gc
import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_support import LAST, RANK, RANK_SUM, RANKS, SIZE, same

import roundel.torch as hvd
from roundel.core.operations import Kind
from roundel.torch import _plain

DTYPES = [
    *(torch.int16, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
HAS_SHORT_WAY = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
OPERATIONS = {
    "allreduce": lambda tensor, name: hvd.allreduce(tensor, name=name, op=hvd.Max),
    "allreduce_": lambda tensor, name: hvd.allreduce_(tensor, name=name, op=hvd.Max),
    "allreduce_async_": lambda tensor, name: hvd.synchronize(
        hvd.allreduce_async_(tensor, name=name, op=hvd.Max)
    ),
    "broadcast": lambda tensor, name: hvd.broadcast(tensor, LAST, name),
    "broadcast_": lambda tensor, name: hvd.broadcast_(tensor, LAST, name),
    "allgather": hvd.allgather,
    "alltoall": lambda tensor, name: hvd.alltoall(tensor, name=name),
    "reducescatter": lambda tensor, name: hvd.reducescatter(tensor, name, op=hvd.Sum),
}


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def gathered(tensor, name=None):
    return _plain.run(Kind.ALLGATHER, tensor, name, hvd.global_process_set)


def check_ordinary_tensors_take_it():
    for tensor in [
        *(torch.ones(2, 3, dtype=dtype) for dtype in DTYPES),
        torch.ones(()),
        torch.ones(4, 3)[1:],
        torch.ones(3, 1).t(),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ]:
        assert (gathered(tensor) is not None) == HAS_SHORT_WAY


def check_others_do_not():
    negated = torch.ones(4, dtype=torch.complex64).conj().imag.as_strided((2,), (1,))
    assert negated.is_neg() and negated.is_contiguous()
    for tensor in [
        negated,
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(2, 3).t(),
        torch.ones(1).expand(2),
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.ones(2).to_mkldnn(),
        torch.ones(2).to(torch.float8_e5m2),
        torch.ones(2, dtype=torch.uint8).view(getattr(torch, "uint4", torch.bits8)),
        torch.ones(2).as_subclass(Subclass),
        torch.ones(2, requires_grad=True),
        [1.0],
        None,
    ]:
        assert gathered(tensor) is None
    torch.vmap(lambda row: row if gathered(row) is None else None)(torch.ones(2, 2))


def check_ranks_may_take_different_ways():
    names = [None, "", "plain", "größe", "not UTF-8 \udcff", 7]
    shapes = [(SIZE,), (SIZE, 1, 2, 1, 2, 3)]
    for operation, dtype in itertools.product(OPERATIONS.values(), DTYPES):
        for name, shape in zip(names, itertools.cycle(shapes)):
            values = torch.arange(torch.Size(shape).numel()).view(shape) * (RANK + 1) % 5
            general = values.to(dtype, copy=True).as_subclass(Subclass)
            expected = operation(general.clone().as_subclass(Subclass), name)
            found = operation(values.to(dtype) if RANK == 0 else general, name)
            same(found.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))
            assert found.stride() == expected.stride()


def check_results_own_their_memory():
    results = [hvd.allgather(torch.full((40_000, 2), float(n))) for n in range(6)]
    rows = [result[-1] for result in results]
    del results
    gc.collect()
    for n in range(6):
        hvd.allgather(torch.full((40_000, 2), -1.0))
        same(rows[n], torch.full((2,), float(n)))


def check_results_are_ordinary_tensors():
    weight = torch.ones((), requires_grad=True)
    result = hvd.allgather(torch.tensor([[float(RANK)]]))
    result.mul_(weight).sum().backward()
    assert weight.grad == RANK_SUM
    with torch.inference_mode():
        same(hvd.allgather(torch.tensor([RANK])).add_(1), torch.tensor(RANKS) + 1)
    share = hvd.reducescatter(torch.ones(1, 3), op=hvd.Sum)
    same(share, torch.full((int(RANK == 0), 3), float(SIZE)))
    if RANK:
        assert share.resize_(9).shape == (9,)


def check_tensors_without_memory_are_refused():
    with pytest.raises(ValueError, match="dense"):
        hvd.allreduce(torch.ones(2).to_mkldnn())
    ones = torch.ones(SIZE)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(ValueError, match="no memory"):
        hvd.allreduce(ones)
    for operation in OPERATIONS.values() if HAS_SHORT_WAY else ():
        with pytest.raises(ValueError, match="no memory"):
            torch.func.functionalize(operation)(ones, None)


def check_tensors_whose_storage_was_freed_are_refused():
    whole = torch.ones(10_000 * SIZE)
    tensors = [whole, whole[5_000 * SIZE :], whole[SIZE::2]]
    whole.untyped_storage().resize_(0)
    for operation, tensor in itertools.product(OPERATIONS.values(), tensors):
        with pytest.raises(ValueError, match="no memory"):
            operation(tensor, None)


def check_odd_arguments_mean_the_same():
    same(hvd.broadcast(torch.tensor([RANK]), True), torch.tensor([1]))
    for root in (None, 0.5, "0", 2**40, -1, SIZE):
        with pytest.raises(ValueError, match="root"):
            hvd.broadcast_(torch.ones(1), root)
    for op in (None, 6, -1, 257, "Sum"):
        with pytest.raises(ValueError, match="op must be"):
            hvd.reducescatter(torch.ones(SIZE), op=op)


def check_a_tensor_may_be_replaced_while_it_is_reduced_in_place():
    if RANK:
        hvd.barrier()
    mine = torch.ones(1 << 24)
    handle = hvd.allreduce_async_(mine, name="replaced in place", op=hvd.Sum)
    if not RANK:
        mine.data = torch.zeros(1)
        hvd.barrier()
    assert (hvd.synchronize(handle) == (SIZE if RANK else 0)).all()
