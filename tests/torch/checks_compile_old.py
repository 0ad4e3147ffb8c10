"""Where PyTorch can't keep operators in order, an operation breaks the graph."""

import pytest
import torch
from torch_support import RANK, RANK_SUM, SIZE, same

import roundel.torch as hvd


def function(x):
    hvd.barrier()
    hvd.allreduce_(x.detach().clone())
    return hvd.allreduce(2 * x, op=hvd.Sum) + 1


def check_a_full_graph_says_what_to_change():
    with pytest.raises(Exception, match="upgrade_pytorch_or_compile_without_fullgraph"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(2))
    torch.compiler.reset()


def check_operations_break_the_graph():
    x = torch.full((2,), float(RANK), requires_grad=True)
    result = torch.compile(function, backend="aot_eager")(x)
    result.sum().backward()
    same(result.detach(), torch.full((2,), 2.0 * RANK_SUM + 1))
    same(x.grad, torch.full((2,), 2.0 * SIZE))
