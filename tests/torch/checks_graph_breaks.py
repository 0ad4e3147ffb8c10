"""`torch.compile` with graph breaks, on every version of PyTorch."""

import torch
from torch_support import RANK, RANKS, SIZE, Twins, batch, same

import roundel.torch as hvd


def check_a_compiled_training_step():
    twins = Twins(make=lambda parameters: torch.optim.SGD(parameters, lr=0.1))

    @torch.compile(backend="aot_eager")
    def train_on(inputs):
        twins.optimizer.zero_grad()
        (twins.model(inputs) - 1).square().mean().backward()
        twins.optimizer.step()

    for step in range(3):
        train_on(batch(step, RANK))
        twins.lone_optimizer.zero_grad()
        twins.whole_loss(step).backward()
        twins.lone_optimizer.step()
    twins.compare()


def check_operations_that_break_the_graph():
    weight, rows = torch.nn.Parameter(torch.tensor(float(RANK))), torch.eye(2).to_sparse()
    optimizer = torch.optim.SGD([weight], lr=RANK + 1)
    found = []

    @torch.compile(backend="aot_eager")
    def function(x, handle):
        hvd.broadcast_parameters([weight], 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        found.append(hvd.sparse_allreduce_async(rows, "rows", hvd.Sum)())
        found.append(hvd.synchronize(handle))
        gathered = hvd.allgather(2 * x)
        return gathered + hvd.broadcast_object(RANK + 1), hvd.join()

    x = torch.ones(RANK + 1, requires_grad=True)
    result, last = function(x, hvd.allreduce_async(torch.ones(2)))
    same([each.to_dense() for each in found], [SIZE * torch.eye(2), torch.ones(2)])
    assert weight.item() == 0
    assert optimizer.param_groups[0]["lr"] == 1
    result.sum().backward()
    same(result.detach(), torch.full((sum(RANKS) + SIZE,), 3.0))
    same(x.grad, torch.full_like(x, 2))
    assert last in RANKS


def check_operations_in_functions_that_the_compiler_has_given_up_on():
    @torch.compile(backend="aot_eager")
    def function(x, name):
        hvd.allreduce_(x, name=name, op=hvd.Sum)
        return hvd.allgather(x, name), hvd.synchronize(hvd.allgather_async(x, name))

    with torch._dynamo.config.patch(cache_size_limit=2):
        for n in range(5):
            same(function(torch.ones(1), f"name {n}"), [torch.full((SIZE,), float(SIZE))] * 2)
