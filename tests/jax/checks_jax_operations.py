"""Trees, dtypes, process sets and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax_cases import RANK, RANKS, ROOT, SIZE, close

import roundel
import roundel.jax as rd
from roundel.core import basics

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def eager_and_compiled(function):
    return function, jax.jit(function)


def check_public_names():
    assert len(set(rd.__all__)) == len(rd.__all__)
    assert set(rd.__all__) - set(basics.__all__) == {
        *("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier", "join"),
        *("allgather_object", "broadcast_object", "broadcast_parameters"),
        *("Compression", "DistributedOptimizer", "elastic", "use_device"),
    }
    assert {name for name in vars(rd) if not name.startswith("_")} == set(rd.__all__)


def check_every_dtype_in_one_tree():
    with jax.enable_x64():
        tree = {name: np.full((2, 1), RANK + 1, jnp.dtype(name)) for name in DTYPES}
        for function in eager_and_compiled(lambda tree: rd.allreduce(tree, op=rd.Sum)):
            for name, total in function(tree).items():
                assert isinstance(total, jax.Array)
                assert total.dtype == name
                assert total.tolist() == [[SIZE * (SIZE + 1) // 2]] * 2


def check_structure_scalars_and_empty_leaves():
    tree = {"a": [float(RANK), None, ()], "flag": RANK == 0, "empty": np.zeros((0, 3))}
    for function in eager_and_compiled(rd.allgather):
        gathered = function(tree)
        assert jax.tree.structure(gathered) == jax.tree.structure(tree)
        close(gathered["a"][0], list(RANKS))
        assert gathered["flag"].tolist() == [rank == 0 for rank in RANKS]
        assert gathered["empty"].shape == (0, 3)
        assert function({"none": None}) == {"none": None}


def check_transposed_operands_and_results():
    x = np.arange(6.0).reshape(2, 3)
    close(jax.jit(lambda x: rd.allgather(x.T).T)(x), np.tile(x, SIZE))
    close(rd.allgather(x.T), np.tile(x, SIZE).T)


def check_min_max_and_product():
    def reduce(x):
        return [rd.allreduce(x, op=op) for op in (rd.Min, rd.Max, rd.Product)]

    for function in eager_and_compiled(reduce):
        assert function(RANK + 2) == [2, SIZE + 1, np.prod(np.arange(SIZE) + 2)]


def check_compression():
    tree = {"float": np.float32(1 + 2**-12), "int": np.int32(2**20 + 1)}
    for function in eager_and_compiled(lambda x: rd.allreduce(x, compression=rd.Compression.fp16)):
        mean = function(tree)
        assert (mean["float"].dtype, mean["float"]) == (jnp.float32, 1)
        assert (mean["int"].dtype, mean["int"]) == (jnp.int32, 2**20 + 1)


def check_broadcast_parameters_with_random_keys():
    state = {"weights": jnp.full(3, RANK), "key": jax.random.key(RANK), "step": RANK}
    for function in eager_and_compiled(lambda tree: rd.broadcast_parameters(tree, ROOT)):
        shared = function(state)
        assert shared["key"] == jax.random.key(ROOT)
        assert shared["weights"].tolist() == [shared["step"]] * 3 == [ROOT] * 3
    assert state["weights"].tolist() == [RANK] * 3
    assert rd.allgather(state["key"])[ROOT] == jax.random.key(ROOT)


def check_a_result_stays_on_its_device():
    assert rd.allreduce(jax.device_put(1.0, jax.devices()[0])).committed
    assert not rd.allreduce(jnp.ones(2)).committed


def check_ragged_allgather():
    gathered = rd.allgather([jnp.full((RANK, 2), RANK), jnp.arange(2 - RANK)])
    close(gathered[0], [[rank] * 2 for rank in RANKS for _ in range(rank)])
    close(gathered[1], [n for rank in RANKS for n in range(2 - rank)])


def check_alltoall_with_splits():
    splits = jnp.arange(SIZE) + RANK
    rows = np.repeat(10 * RANK + np.arange(SIZE), splits)
    (first, second), received = rd.alltoall((rows, -rows), splits)
    assert received.dtype == jnp.int32
    assert received.tolist() == [RANK + sender for sender in RANKS]
    close(first, np.repeat(10 * np.arange(SIZE) + RANK, received))
    close(second, -first)


def check_alltoall_with_splits_says_why_it_cant_be_compiled():
    x = jnp.ones(SIZE)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: rd.alltoall(x, [1] * SIZE))(x)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(rd.alltoall)(x, jnp.ones(SIZE, int))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(rd.alltoall)(x, [1] * SIZE)


def check_shard_of_a_jax_array():
    share = roundel.shard(jnp.arange(2 * SIZE))
    assert isinstance(share, jax.Array)
    assert share.tolist() == [RANK, RANK + SIZE]


def check_objects():
    assert rd.broadcast_object({"rank": RANK} if RANK == ROOT else None, ROOT) == {"rank": ROOT}
    assert rd.allgather_object(str(RANK)) == [str(rank) for rank in RANKS]


def check_process_set():
    members = list(RANKS)[1:]
    others = rd.add_process_set(members)

    def function(x):
        return (
            rd.allgather(x, process_set=others),
            rd.reducescatter(jnp.arange(len(members)) * x, op=rd.Sum, process_set=others),
            rd.broadcast(x, ROOT, process_set=others),
        )

    if RANK in members:
        for each in eager_and_compiled(function):
            gathered, share, root = each(RANK)
            close(gathered, members)
            close(share, [(RANK - 1) * sum(members)])
            assert root == ROOT
    else:
        for each in eager_and_compiled(lambda x: rd.allreduce(x, process_set=others)):
            with pytest.raises(ValueError, match="not in"):
                each(1.0)
    assert rd.remove_process_set(others)


def check_bad_arguments():
    x = jnp.ones(SIZE)
    for message, call in [
        (r"\['f'\] is a function", lambda: rd.allreduce({"w": x, "f": lambda: 0})),
        ("the value is a str", lambda: rd.broadcast("text", 0)),
        ("todense", lambda: rd.allreduce([sparse.BCOO((x, jnp.zeros((SIZE, 1), int)), shape=[9])])),
        ("random key", lambda: rd.allreduce(jax.random.key(0))),
        ("float8", lambda: rd.allreduce(np.ones(2, jnp.float8_e4m3fn))),
        ("scalar", lambda: rd.reducescatter(1.0)),
        ("scalar", lambda: jax.vmap(rd.alltoall)(x)),
        ("op must be", lambda: rd.allreduce(x, op=17)),
        ("plain numbers", lambda: jax.jit(lambda f: rd.allreduce(x, prescale_factor=f))(2.0)),
        ("root_rank", lambda: jax.jit(lambda root: rd.broadcast(x, root))(0)),
        ("root_rank", lambda: jax.jit(lambda: rd.broadcast(x, 2**70))()),
        ("jax_enable_x64", lambda: rd.allreduce(np.int64(2**40))),
        ("root", lambda: rd.broadcast(x, SIZE)),
        ("splits", lambda: rd.alltoall(x, [1] * (SIZE + 1))),
        ("splits", lambda: rd.alltoall(x, [0.5] * SIZE)),
        ("splits", lambda: rd.alltoall(x, [2] * SIZE)),
        ("not registered", lambda: rd.allreduce(x, process_set=rd.ProcessSet([0]))),
        ("outside jit", lambda: jax.jit(rd.join)()),
        ("outside jit", lambda: jax.jit(lambda: rd.broadcast_object(1))()),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
