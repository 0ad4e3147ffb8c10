"""What each operation should give, in plain NumPy, and random inputs to try it on."""

import functools
import hashlib

import ml_dtypes
import numpy as np

import roundel.numpy as hvd
from roundel.core import world

NARROW = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
DTYPES = NARROW + [np.dtype(code) for code in "?bBhHiIqQfdgFDG"]


def multiply(a, b):
    """NumPy's own product of complex numbers may use fused instructions."""
    if a.dtype.kind != "c":
        return a * b
    product = np.empty_like(a)
    product.real, product.imag = (
        a.real * b.real - a.imag * b.imag,
        a.real * b.imag + a.imag * b.real,
    )
    return product


UFUNCS = {
    hvd.Average: np.add,
    hvd.Sum: np.add,
    hvd.Min: np.minimum,
    hvd.Max: np.maximum,
    hvd.Product: multiply,
}


def random_shape(rng):
    """Scalars and empty arrays, and sizes on both sides of each switch of algorithm."""
    shape = [int(length) for length in rng.integers(0, 6, rng.integers(0, 4))]
    if shape and rng.random() < 0.5:
        shape[rng.integers(len(shape))] = int(2 ** rng.uniform(3, 14.5))
    return tuple(shape)


def random_array(rng, dtype, shape):
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    values = rng.normal(size=shape)
    if dtype.kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype)


def random_view(rng, array):
    """An array with the same values, and the array that holds it among untouched zeros."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 2, -1, -3], array.ndim)
    if rng.random() < 0.5 or not array.ndim:
        whole = array.copy()
        return whole, whole
    whole = np.zeros([array.shape[axis] * abs(steps[axis]) for axis in order], array.dtype)
    view = whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view, whole


def scaled(array, factor):
    if factor == 1:
        return array
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        product = array.astype(np.float64) * factor
        inside = (product > limits.min) & (product < limits.max)
        result = np.where(inside, product, 0).astype(array.dtype)
        result[product >= limits.max], result[product <= limits.min] = limits.max, limits.min
        return result
    wide = widened(array)
    return (wide * wide.real.dtype.type(factor)).astype(array.dtype)


def widened(array):
    return array.astype(np.float32) if array.dtype in NARROW else array


def reduced(arrays, op, prescale=1, postscale=1, size=None):
    with np.errstate(over="ignore"):
        total = functools.reduce(UFUNCS[op], [widened(scaled(each, prescale)) for each in arrays])
        divisor = (size or len(arrays)) if op == hvd.Average else 1
        return np.asarray(scaled(np.asarray(total), postscale / divisor)).astype(arrays[0].dtype)


def leeway(arrays, op, prescale=1, postscale=1, size=None, ranks=None):
    """How far a result may be from `reduced`, or None if it must be equal.

    Between hosts, floats are not combined in rank order, and 16-bit ones are rounded once more.
    """
    dtype, host_of = arrays[0].dtype, world.require().membership.host_of
    hosts = {host_of[rank] for rank in ranks or range(len(host_of))}
    if len(hosts) == 1 or dtype.kind in "biu" or op in (hvd.Min, hvd.Max):
        return None
    magnitudes = [np.abs(widened(each)) for each in arrays]
    magnitude = reduced(magnitudes, op, abs(prescale), abs(postscale), size)
    own, wide = ml_dtypes.finfo(dtype), np.finfo(magnitude.dtype)
    relative = (len(arrays) + 2) * wide.eps + (2 * float(own.eps) if dtype in NARROW else 0)
    if op == hvd.Product:
        relative *= len(hosts)
    return magnitude * relative + 3 * len(hosts) * magnitude.dtype.type(own.smallest_subnormal)


def random_reduction(rng, dtypes, ops):
    """Keyword arguments that are valid for all of the dtypes."""
    kinds = {dtype.kind for dtype in dtypes}
    refused = [hvd.Average] * ("b" in kinds) + [hvd.Min, hvd.Max] * ("c" in kinds)
    op = int(rng.choice([op for op in ops if op not in refused]))
    factors = [1] if "b" in kinds else [1, 1, 0.5, 1 / 3, -2.5]
    return {
        "op": op,
        "prescale_factor": float(rng.choice(factors)),
        "postscale_factor": float(rng.choice(factors)),
    }


def adasum(arrays):
    if len(arrays) == 1:
        return arrays[0].astype(np.float64)
    a, b = adasum(arrays[: len(arrays) // 2]), adasum(arrays[len(arrays) // 2 :])
    return sum(x * (1 - np.vdot(a, b) / (2 * np.vdot(x, x))) for x in (a, b) if x.any())


def assert_same(got, expected, note="", within=None):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    same = got == expected
    if within is not None:
        with np.errstate(invalid="ignore"):
            same |= np.abs(widened(got) - widened(expected)) <= within
    assert np.all(same), f"{note}\n{got}\n{expected}"


def digest(array):
    """A long double has bytes of padding, which may hold anything."""
    parts = [array]
    if array.dtype.char in "gG":
        high = array.astype({"g": "d", "G": "D"}[array.dtype.char])
        parts = [high, (array - high).astype(high.dtype)]
    return hashlib.sha1(b"".join(part.tobytes() for part in parts)).hexdigest()


def assert_ranks_agree(digests):
    """A collective. Ranks that have a result by one name must have the same bits."""
    for rank, theirs in enumerate(hvd.allgather_object(digests)):
        different = [name for name in digests if theirs.get(name, digests[name]) != digests[name]]
        assert not different, f"rank {rank} has other bits in {different}"
