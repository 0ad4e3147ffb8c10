"""DistributedOptimizer with sparse gradients."""

import torch
from torch import nn
from torch_support import LAST, RANK, RANKS, SIZE, Twins, batch, network

import roundel.torch as hvd


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(12, 3, sparse=True).double()
        self.head = network()

    def loss(self, step, rank, looks_up=True):
        words = torch.tensor([step, rank, step + rank, rank])
        features = batch(step, rank) + (self.table(words) if looks_up else 0)
        return self.head(features).square().mean()


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def check_sparse_gradients():
    for options in [{}, {"groups": 2}, {"sparse_as_dense": True}, {"gradient_predivide_factor": 2}]:
        for set_to_none in (True, False):
            twins = Twins(Lookup(), plain_sgd, Lookup.loss, **options)
            twins.train(set_to_none=set_to_none).compare()
            assert twins.model.table.weight.grad.is_sparse


def check_ranks_without_a_sparse_gradient():
    def loss(model, step, rank):
        # Nobody looks anything up in step 0, and from then on one rank does.
        return model.loss(step, rank, looks_up=step > 0 and rank == step % SIZE)

    def sparse_adam(parameters):
        return torch.optim.SparseAdam([next(parameters)])

    for options in [{}, {"groups": 1}, {"sparse_as_dense": True}]:
        Twins(Lookup(), plain_sgd, loss, **options).train(range(4)).compare()
    Twins(Lookup(), sparse_adam, loss).train(range(1, 4)).compare()
    Twins(Lookup(), sparse_adam, loss).train([0]).compare()


def check_a_gradient_that_is_sparse_on_some_ranks_only():
    def loss(model, step, rank):
        return model.loss(step, rank) + (model.table.weight.square().sum() if rank else 0)

    Twins(Lookup(), plain_sgd, loss).train().compare()


def check_ranks_join_while_others_exchange_embedding_gradients():
    for options in [{}, {"groups": 2}]:
        twins = Twins(Lookup(), plain_sgd, Lookup.loss, **options)
        # Rank 0 has no batch at all.
        for step in range(3 * RANK):
            twins.optimizer.zero_grad()
            twins.model.loss(step, RANK).backward()
            twins.optimizer.step()
        hvd.broadcast_parameters(twins.model.state_dict(), hvd.join())
        for step in range(3 * LAST):
            twins.lone_optimizer.zero_grad()
            twins.whole_loss(step, [rank for rank in RANKS if step < 3 * rank]).backward()
            twins.lone_optimizer.step()
        twins.train().compare()
