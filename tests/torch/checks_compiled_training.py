"""DistributedOptimizer under `torch.compile`, on every version of PyTorch."""

import torch
from torch_support import RANK, Twins, batch

import roundel.torch as hvd


def check_a_compiled_training_step():
    twins = Twins(op=hvd.Average)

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
