"""The operations' gradients, SyncBatchNorm, and the functions that Keras calls."""

import pytest
import torch
from torch_support import LAST, RANK, RANKS, SIZE, all_but_rank_0, close, normal, ranks_agree, same

import roundel.torch as hvd
from roundel.torch._gradients import reduce_gradients


def incoming(rank, *shape):
    return normal(100 + rank, *shape)


def mean_incoming(*shape, ranks=RANKS):
    return sum(incoming(rank, *shape) for rank in ranks) / len(ranks)


def gradient_of(operation, *shape):
    tensor = normal(RANK, *shape).requires_grad_()
    result = operation(tensor).mul_(1)  # A result may be changed in place.
    result.backward(incoming(RANK, *result.shape))
    return tensor.grad


def alone_and_in_a_group(name, **options):
    """The group has members that get no gradient, and that can have none."""
    grouped = getattr(hvd, f"grouped_{name}")
    yield lambda tensor: getattr(hvd, name)(tensor, name="alone", **options)
    yield lambda tensor: grouped([torch.ones(4).long(), tensor, 2 * tensor], **options)[1]


def check_allreduce_gradient():
    for operation in alone_and_in_a_group("allreduce", op=hvd.Sum, prescale_factor=3):
        close(gradient_of(operation, 4), 3 * SIZE * mean_incoming(4))
    close(gradient_of(hvd.allreduce), mean_incoming())
    compressed = gradient_of(lambda t: hvd.allreduce(t, compression=hvd.Compression.fp16), 4)
    torch.testing.assert_close(compressed, mean_incoming(4), atol=5e-3, rtol=0)


def check_allgather_gradient():
    rows = [2 * rank for rank in RANKS]
    for operation in alone_and_in_a_group("allgather"):
        close(gradient_of(operation, rows[RANK], 3), mean_incoming(sum(rows), 3).split(rows)[RANK])


def check_broadcast_gradient():
    found = gradient_of(lambda tensor: hvd.broadcast(tensor, LAST), 4)
    close(found, mean_incoming(4) * (RANK == LAST))


def check_alltoall_gradient():
    # Rank r gets r + 1 rows from everyone, and the last two rows are not sent.
    splits = [rank + 1 for rank in RANKS]
    found = gradient_of(lambda tensor: hvd.alltoall(tensor, splits)[0], sum(splits) + 2, 3)
    returned = [incoming(rank, SIZE * (rank + 1), 3).chunk(SIZE)[RANK] for rank in RANKS]
    same(found, torch.cat([*returned, torch.zeros(2, 3)]))
    returned = [incoming(rank, SIZE)[RANK] for rank in RANKS]
    same(gradient_of(hvd.alltoall, SIZE), torch.stack(returned))


def check_reducescatter_gradient():
    shares = torch.empty(7).tensor_split(SIZE)
    gathered = torch.cat([incoming(rank, len(shares[rank]), 2) for rank in RANKS])
    for op, factor in [(hvd.Average, 6), (hvd.Sum, 6 * SIZE)]:
        options = {"op": op, "prescale_factor": 2, "postscale_factor": 3}
        for operation in alone_and_in_a_group("reducescatter", **options):
            close(gradient_of(operation, 7, 2), factor * gathered)


def check_gradients_in_a_process_set():
    with all_but_rank_0() as members:
        if members.included():
            found = gradient_of(lambda tensor: hvd.allgather(tensor, process_set=members), 2)
            close(found, mean_incoming(2 * LAST, ranks=RANKS[1:]).chunk(LAST)[RANK - 1])
            found = gradient_of(lambda tensor: hvd.broadcast(tensor, 1, process_set=members), 2)
            close(found, mean_incoming(2, ranks=RANKS[1:]) * (RANK == 1))


def check_second_derivatives():
    for operation, second in [
        (hvd.allreduce, 2.0),
        (hvd.allgather, 2.0),
        (lambda tensor: hvd.broadcast(tensor, 0), 2.0 * (RANK == 0)),
    ]:
        tensor = torch.ones(1, requires_grad=True)
        (first,) = torch.autograd.grad(operation(tensor).square().sum(), tensor, create_graph=True)
        # The broadcast's first derivative is zero off the root, so the mean has one term in SIZE.
        share = 1 if operation is hvd.allreduce else 1 / SIZE
        close(torch.autograd.grad(first.sum(), tensor)[0], torch.tensor([second * share]))


def check_sync_batch_norm_matches_one_whole_batch():
    for kind, trailing, rows, options in [
        (torch.nn.BatchNorm1d, (), [1] * SIZE, {}),
        (torch.nn.BatchNorm1d, (5,), [2 * rank for rank in RANKS], {"momentum": None}),
        (torch.nn.BatchNorm2d, (2, 3), [rank + 1 for rank in RANKS], {"affine": False}),
        (torch.nn.BatchNorm3d, (2, 1, 2), [2] * SIZE, {"track_running_stats": False}),
    ]:
        ours, lone = hvd.SyncBatchNorm(3, **options).double(), kind(3, **options).double()
        for step in range(2):
            whole = (normal(step, sum(rows), 3, *trailing) + 1000).requires_grad_()
            mine = whole.detach().split(rows)[RANK].requires_grad_()
            pull = normal(9, *whole.shape)
            expected, found = lone(whole), ours(mine)
            expected.backward(pull)
            found.backward(pull.split(rows)[RANK])
            close(found, expected.split(rows)[RANK])
            close(mine.grad, whole.grad.split(rows)[RANK])
        for found, expected in zip(ours.parameters(), lone.parameters(), strict=True):
            close(hvd.allreduce(found.grad, op=hvd.Sum), expected.grad)
        close(ours.state_dict(), lone.state_dict())
        assert ranks_agree(ours.buffers())
        if RANK == 0:
            close(ours.eval()(whole), lone.eval()(whole))


def check_sync_batch_norm_in_16_bits():
    whole = normal(0, 500 * SIZE, 2).mul(100).half()
    found = hvd.SyncBatchNorm(2)(whole.chunk(SIZE)[RANK])
    close(found, torch.nn.BatchNorm1d(2)(whole.float()).half().chunk(SIZE)[RANK])


def check_sync_batch_norm_leaves_out_a_joined_rank():
    if RANK:
        whole = normal(0, 4 * LAST, 2).float()
        found = hvd.SyncBatchNorm(2)(whole.chunk(LAST)[RANK - 1].requires_grad_())
        found.sum().backward()
        close(found, torch.nn.BatchNorm1d(2)(whole).chunk(LAST)[RANK - 1])
    hvd.join()


def check_sync_batch_norm_refuses_a_wrong_shape():
    for shape in [(3,), (4, 1)]:
        with pytest.raises(ValueError, match=r"\(N, 3"):
            hvd.SyncBatchNorm(3)(torch.ones(shape))


def check_reduce_gradients():
    for groups, sparse_as_dense in [(None, False), ([[0, 1], [2], [3]], False), (None, True)]:
        mine = [incoming(RANK, 3), None, incoming(RANK, 2, 2).to_sparse(1), incoming(RANK)]
        dense, none, rows, scalar = reduce_gradients(
            mine,
            name="gradients",
            op=hvd.Average,
            prescale_factor=1.0,
            postscale_factor=1.0,
            compression=hvd.Compression.none,
            process_set=hvd.global_process_set,
            groups=groups,
            sparse_as_dense=sparse_as_dense,
        )
        assert none is None
        assert rows.is_sparse != sparse_as_dense
        expected = [mean_incoming(3), mean_incoming(2, 2), mean_incoming()]
        close([dense, rows.to_dense(), scalar], expected)
