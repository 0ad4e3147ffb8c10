"""Tensors on a device: a real one, or that of pretend_gpu.py."""

import copy
import itertools
import os
import random
import sys

import torch
from torch_support import LAST, RANK, RANKS, SIZE, batch, close, network, same, seeded, sgd

import roundel.numpy as on_host
import roundel.torch as hvd
from roundel._native import Route
from roundel.core import world

DEVICE = hvd.use_device()
runtime = getattr(sys.modules.get("pretend_gpu"), "runtime", None) or getattr(torch, DEVICE.type)
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def sample(rank, *shape, dtype=torch.float32):
    return torch.randint(0, 5, shape, generator=seeded(rank)).to(DEVICE, dtype)


def total(*shape, dtype=torch.float32):
    return sum(sample(rank, *shape, dtype=dtype) for rank in RANKS)


def check_the_route():
    assert (Route.TORCH in world.current.routes) == ("TEST_SHARES_A_GPU" not in os.environ)


def check_integers_come_out_as_on_the_host():
    ops = [hvd.Sum, hvd.Average, hvd.Min, hvd.Max, hvd.Product]
    for dtype, op, (pre, post) in itertools.product(INTEGERS, ops, [(1, 1), (0.3, -2.5), (3, 1)]):
        limits, draw = torch.iinfo(dtype), random.Random(RANK)
        numbers = [draw.randint(limits.min, limits.max) >> bits for bits in range(limits.bits)]
        mine = torch.tensor([limits.min, limits.max, 0, *numbers], dtype=dtype)
        options = {"op": op, "prescale_factor": pre, "postscale_factor": post}
        expected = torch.from_numpy(on_host.allreduce(mine.numpy(), **options))
        same(hvd.allreduce(mine.to(DEVICE), **options).cpu(), expected)


def check_float16_neither_overflows_nor_underflows():
    mine = torch.tensor([60000, 2**-24, -65504, 1 / 3] * SIZE, dtype=torch.float16, device=DEVICE)
    same(hvd.allreduce(mine[1:]), mine[1:])
    same(hvd.reducescatter(mine), mine[:4])


def check_a_nan_wins():
    mine = torch.tensor([torch.nan if rank == RANK else 1 for rank in RANKS], device=DEVICE)
    for op in (hvd.Min, hvd.Max, hvd.Sum):
        assert hvd.allreduce(mine, op=op).isnan().all()


def check_a_mixed_group():
    dtypes = [torch.float32, torch.bfloat16, torch.int64]
    shapes = [(), (0,), (5, 3), (2, 3, 4, 5), (4 << 20,)]
    layouts = [*itertools.product(shapes[:-1], dtypes), (shapes[-1], dtypes[0])]
    mine = [sample(RANK, *shape, dtype=dtype) for shape, dtype in layouts]
    if RANK == 0:
        mine[9] = mine[9].contiguous(memory_format=torch.channels_last)
    totals = [total(*shape, dtype=dtype) for shape, dtype in layouts]
    same(hvd.grouped_allreduce(mine, op=hvd.Sum), totals)
    # The last would be summed twice where it overlaps.
    hvd.grouped_allreduce_([mine[-1][7:20], *mine], op=hvd.Sum)
    same(mine, totals)
    hvd.broadcast_parameters([each.add_(RANK) for each in mine], LAST)
    same(mine, [each + LAST for each in totals])


def check_even_ragged_and_lopsided_gathers():
    for rows in ([3] * SIZE, list(RANKS), [0] * SIZE, [3 << 20, *range(LAST)]):
        parts = [sample(rank, rows[rank], 2, dtype=torch.int32) for rank in RANKS]
        same(hvd.allgather(parts[RANK]), torch.cat(parts))


def check_uneven_scatters():
    mine = sample(RANK, 2 * SIZE + 1, 3)
    same(hvd.reducescatter(mine, op=hvd.Sum), total(2 * SIZE + 1, 3).tensor_split(SIZE)[RANK])
    splits = torch.tensor([rank % 3 for rank in RANKS], dtype=torch.int32, device=DEVICE)
    received, counts = hvd.alltoall(mine, splits)
    start, count = int(splits[:RANK].sum()), RANK % 3
    parts = [sample(rank, 2 * SIZE + 1, 3)[start : start + count] for rank in RANKS]
    same((received, counts), (torch.cat(parts), torch.full_like(splits, count)))


def check_a_joined_rank_changes_nothing():
    if RANK or SIZE == 1:
        others = torch.arange(min(1, LAST), SIZE, device=DEVICE) + 2
        mine = others.new_tensor(RANK + 2)
        same(hvd.allreduce(mine, op=hvd.Min), others.min())
        same(hvd.allreduce(-mine, op=hvd.Max), -others.min())
        same(hvd.allreduce(mine, op=hvd.Product, prescale_factor=2), (2 * others).prod())
        same(hvd.allreduce(mine.half(), op=hvd.Sum), others.sum().half())
        rows = hvd.sparse_allreduce_async(mine.expand(2, 3).to_sparse(1), "rows", hvd.Sum)()
        same(rows.to_dense(), others.sum().expand(2, 3))
    hvd.join()


def check_work_on_other_streams():
    producer, consumer = runtime.Stream(), runtime.Stream()
    side = 64 if DEVICE.type == "cpu" else 2048
    for step in range(1, 4):
        with runtime.stream(producer):
            late = torch.full((side, side), float(step), device=DEVICE)
            for _ in range(20):
                late = late @ torch.eye(side, device=DEVICE)
            handles = hvd.allreduce_async(late, op=hvd.Sum), hvd.allgather_async(late)
            # This would get the memory of `late`, if that were freed too soon.
            del late
            torch.zeros(side, side, device=DEVICE)
        with runtime.stream(consumer):
            summed, gathered = map(hvd.synchronize, handles)
            assert (summed == step * SIZE).all()
            assert (gathered == step).all()


def check_training():
    model = network().to(DEVICE)
    lone_model = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    lone_optimizer = sgd(lone_model.parameters())
    for step in range(3):
        for each, updater, ranks in (model, optimizer, [RANK]), (lone_model, lone_optimizer, RANKS):
            updater.zero_grad()
            inputs = torch.cat([batch(step, rank) for rank in ranks]).to(DEVICE)
            each(inputs).square().mean().backward()
            updater.step()
    close(list(model.parameters()), list(lone_model.parameters()))
