"""Wrappers that meet other wrappers, other operations or a join."""

import functools

import torch
from torch import nn
from torch_support import (
    LAST,
    RANK,
    RANKS,
    SIZE,
    Twins,
    adam,
    all_but_rank_0,
    close,
    gradients,
    loss_of,
    mean_gradients,
    network,
    sgd,
)

import roundel.torch as hvd


def loss_of_only_part(model, step, rank):
    return loss_of(*model.values(), step, rank)


def check_two_optimizers_with_the_same_names():
    first, second = Twins(network(1)), Twins(network(2))
    # One backward pass reaches both models, but on rank 0 only the second.
    sum(loss_of(each.model, 0) for each in (first, second)[RANK == 0 :]).backward()
    first.whole_loss(0, RANKS[1:]).backward()
    second.whole_loss(0).backward()
    for twins in (second, first):
        twins.optimizer.step()
        twins.lone_optimizer.step()
        twins.compare()


def check_a_step_needs_only_the_backward_pass_of_the_others():
    with all_but_rank_0() as members:
        everyone = [
            Twins(nn.ModuleDict({name: network()}), loss=loss_of_only_part) for name in "ab"
        ]
        if RANK:
            weight = nn.Parameter(torch.zeros(1))
            some = hvd.DistributedOptimizer(sgd([weight]), [("c", weight)], process_set=members)
        for step in range(3):
            calls = [functools.partial(hvd.allreduce, torch.ones(1), name="metric")]
            for twins in everyone:
                twins.model.zero_grad()
                twins.lone_optimizer.zero_grad()
                twins.loss(twins.model, step, RANK).backward()
                twins.whole_loss(step).backward()
                twins.lone_optimizer.step()
                calls.append(twins.optimizer.step)
            if RANK:
                some.zero_grad()
                (weight * RANK).backward()
                calls.append(some.step)
            for call in calls[:: 1 if RANK == LAST else -1]:
                call()
        for twins in everyone:
            twins.compare()
        assert not RANK or weight.grad == SIZE / 2


def check_ranks_that_join_at_different_steps():
    twins = Twins(groups=2)
    for _ in range(2):
        for step in range(1 + RANK):
            twins.optimizer.zero_grad()
            loss_of(twins.model, step).backward()
            twins.optimizer.step()
        hvd.join()
        hvd.broadcast_parameters(twins.model.state_dict(), LAST)
        hvd.broadcast_optimizer_state(twins.optimizer, LAST)
        for step in range(SIZE):
            twins.lone_optimizer.zero_grad()
            twins.whole_loss(step, RANKS[step:]).backward()
            twins.lone_optimizer.step()
        twins.compare()


def check_shared_parameters_are_summed_once():
    model = network()
    named = list(model.named_parameters())
    optimizers = [
        hvd.DistributedOptimizer(sgd([each for _, each in part]), part, op=hvd.Sum)
        for part in (named[:3], named[1:])
    ]
    for step, order in enumerate([(0, 1), (1, 0), (1, 0), (0, 1), (0,), (1, 0)]):
        model.zero_grad()
        loss = loss_of(model, step)
        if step < 3:
            loss.backward()
        else:
            found = torch.autograd.grad(loss, list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), found, strict=True):
                parameter.grad = gradient
        for index in order:
            optimizers[index].synchronize()
        close(gradients(model), [SIZE * each for each in mean_gradients(step)])


def check_wrapping_again_reduces_once():
    model = network()
    first = hvd.DistributedOptimizer(sgd(model.parameters()), op=hvd.Sum)
    second = hvd.DistributedOptimizer(first, op=hvd.Sum)
    third = hvd.DistributedOptimizer(adam(model.parameters()), op=hvd.Sum)
    expected = [SIZE * each for each in mean_gradients()]

    def reduces_once(optimizer):
        optimizer.zero_grad()
        loss_of(model, 0).backward()
        optimizer.synchronize()
        close(gradients(model), expected)

    for optimizer in (third, first, second):
        reduces_once(optimizer)
    del optimizer, second, third
    reduces_once(first)
    reduces_once(first)
