"""GradScaler, which older versions of PyTorch only have for CUDA."""

import functools
import math

import pytest
import torch
from torch_support import LAST, RANK, Twins, loss_of, network, ranks_agree, same

import roundel.torch as hvd

OVERFLOWING_STEP = 1


def step_only(scaler, optimizer):
    scaler.step(optimizer)


def unscale_and_step(scaler, optimizer):
    scaler.unscale_(optimizer)
    scaler.step(optimizer)


def synchronize_by_hand(scaler, optimizer):
    optimizer.synchronize()
    scaler.unscale_(optimizer)
    with optimizer.skip_synchronize():
        scaler.step(optimizer)


def train(twins, finish_step, factor=1):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        before = [parameter.clone() for parameter in twins.model.parameters()]
        twins.optimizer.zero_grad()
        loss = factor * loss_of(twins.model, step)
        if step == OVERFLOWING_STEP and RANK == LAST:
            loss = loss + math.inf * twins.model[0].bias[0]
        scaler.scale(loss).backward()
        finish_step(scaler, twins.optimizer)
        scaler.update()
        if step == OVERFLOWING_STEP:
            same(list(twins.model.parameters()), before)
        else:
            twins.lone_optimizer.zero_grad()
            twins.whole_loss(step).backward()
            twins.lone_optimizer.step()
    assert scaler.get_scale() == 512


def check_all_ranks_skip_a_step_when_one_overflows():
    for finish_step in (step_only, unscale_and_step, synchronize_by_hand):
        for fused in (False, True):
            # A sum would show a second reduction, which a mean would hide.
            make = functools.partial(torch.optim.SGD, lr=0.1, fused=fused)
            twins = Twins(network().float(), make, op=hvd.Sum)
            train(twins, finish_step, 1 / hvd.size())
            twins.compare()


def check_adasum_skips_a_step_when_one_rank_overflows():
    twins = Twins(network().float(), op=hvd.Adasum)
    train(twins, step_only)
    assert ranks_agree(twins.model.parameters())


def check_plain_optimizers_are_left_alone():
    Twins()
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(RANK * weight).backward()
    scaler.step(optimizer)
    assert weight.item() == pytest.approx(-RANK)
