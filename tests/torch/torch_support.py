"""What the checks of the PyTorch binding share. Importing it joins the job."""

import contextlib
import copy
import functools
import importlib
import os

import torch
from torch import nn

import roundel.torch as hvd

if os.environ.get("TEST_PRETEND_GPU"):
    importlib.import_module("pretend_gpu")
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
RANKS = range(SIZE)
LAST = SIZE - 1
RANK_SUM = sum(RANKS)
ROWS_PER_RANK = 4


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def close(actual, expected):
    torch.testing.assert_close(actual, expected)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def normal(seed, *shape):
    return torch.randn(shape, generator=seeded(seed), dtype=torch.float64)


def ranks_agree(tensors):
    mine = [each.detach().contiguous().view(-1).view(torch.uint8).tolist() for each in tensors]
    return all(theirs == mine for theirs in hvd.allgather_object(mine))


@contextlib.contextmanager
def all_but_rank_0():
    """A set in which ranks have other numbers than in the world."""
    members = hvd.add_process_set(RANKS[1:])
    yield members
    hvd.barrier()
    hvd.remove_process_set(members)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()


def batch(step, rank):
    return normal(1000 * step + rank, ROWS_PER_RANK, 3)


def loss_of(model, step, rank=RANK):
    return (model(batch(step, rank).to(next(model.parameters()).dtype)) - 1).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


adam = functools.partial(torch.optim.Adam, lr=0.05)


class Twins:
    """A model that the ranks train on shards, and its copy that one process trains on all."""

    def __init__(self, model=None, make=sgd, loss=loss_of, wrap=True, **options):
        self.model = model or network()
        self.lone_model = copy.deepcopy(self.model)
        self.optimizer = make(self.model.parameters())
        self.lone_optimizer = make(self.lone_model.parameters())
        self.loss = loss
        if wrap:
            self.wrap(**options)

    def wrap(self, **options):
        names = self.model.named_parameters()
        self.optimizer = hvd.DistributedOptimizer(self.optimizer, names, **options)

    def whole_loss(self, step, ranks=RANKS):
        return sum(self.loss(self.lone_model, step, rank) for rank in ranks) / SIZE

    def train(self, steps=range(3), **zeroing):
        for step in steps:
            self.optimizer.zero_grad(**zeroing)
            self.loss(self.model, step, RANK).backward()
            self.optimizer.step()
            self.lone_optimizer.zero_grad(**zeroing)
            self.whole_loss(step).backward()
            self.lone_optimizer.step()
        return self

    def compare(self, **tolerance):
        ours, lone = list(self.model.parameters()), list(self.lone_model.parameters())
        torch.testing.assert_close(ours, lone, **tolerance)
        assert ranks_agree(ours)


def mean_gradients(step=0):
    twins = Twins(wrap=False)
    twins.whole_loss(step).backward()
    return gradients(twins.lone_model)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]
