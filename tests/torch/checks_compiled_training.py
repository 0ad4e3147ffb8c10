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
    @torch.compile(backend="aot_eager")
    def function(x):
        gathered = hvd.allgather(2 * x)
        return gathered + hvd.broadcast_object(RANK + 1), hvd.join()

    x = torch.ones(RANK + 1, requires_grad=True)
    result, last = function(x)
    result.sum().backward()
    same(result.detach(), torch.full((sum(RANKS) + SIZE,), 3.0))
    same(x.grad, torch.full_like(x, 2))
    assert last in RANKS
