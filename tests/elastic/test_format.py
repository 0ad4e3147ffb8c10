"""Values survive a checkpoint to the bit, and no file makes the reader misbehave."""

import contextlib
import copy
import json
import random
import shutil
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from roundel.elastic import ObjectState, _arrays, _format, _values, run_fn
from roundel.elastic._errors import CheckpointError, Damaged

FIXTURE = Path(__file__).parent / "format-1"
ENDLESS = {"range": [0, 2**40, 1]}
# The others depend on which bindings other tests have imported.
CORE_FORMS = [name for name in _values.FORMS if "." not in name or name.startswith("numpy.")]
Point = namedtuple("Point", "x")


def samples():
    """What the fixture holds. Never change it, nor the fixture: add a fixture for a new form."""
    return {
        "plain": [None, True, -3, 0.1, -0.0, "é\n\udc80", [], {}],
        "numbers": [-(2**70), float("inf"), float("nan"), 1 - 2j],
        "bytes": [b"", b"\0\xff", bytearray(b"ab")],
        "keys": {1: "int", "1": "str", (1, 2): "tuple", None: 0, "dict": 1, "data": 2},
        "containers": [(1, [2]), {3}, frozenset({4}), range(1, 9, 2), deque([1], 5), Path("a/b")],
        "dicts": [OrderedDict(b=1, a=2), Counter({30: 1}), defaultdict(list, a=[1])],
        "scalars": [np.float32(1.5), np.bool_(True), np.str_("a"), ml_dtypes.bfloat16(3)],
        "weights": np.arange(6, dtype=np.float32).reshape(2, 3),
        "arrays": [
            np.array([1.5, -2], ml_dtypes.bfloat16),
            np.array([1, 2], ml_dtypes.float8_e4m3fn),
            np.array([[1j]], np.complex64),
            np.array([1, 2], ">i2"),
            np.array(["2020-01-01"], "datetime64[D]"),
            np.array([(1, [2, 3])], [("a", "i1"), ("b", "<f4", (2,))]),
            np.array([[b"a", None, 1]], object),
            np.empty((0, 3), np.int8),
            np.array(7, np.uint64),
        ],
    }


def bits(value):
    """Equal only for values of the same types and bits."""
    if isinstance(value, np.ndarray | np.generic):
        is_raw = value.dtype.kind not in "OT"
        own = value.tobytes() if is_raw else bits(value.tolist())
        return type(value), value.dtype, value.shape, own
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), bits(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [bits(item) for item in value]
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def packed(value, allow_pickle=False):
    files = _format.pack(value, allow_pickle)
    return json.loads(b"".join(files[_format.VALUES])), b"".join(files[_format.ARRAYS])


def round_trip(value, allow_pickle=False):
    document, content = packed(value, allow_pickle)
    return _values.decode(document, _arrays.deserialize(content), allow_pickle)


def test_samples_come_back():
    extra = [np.arange(12).reshape(3, 4)[::2, ::-1], np.eye(2, 3).T, 10**5000]
    extra += [np.bytes_(b""), np.broadcast_to(np.int8(1), (3,)), np.array([1], ml_dtypes.int4)]
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        extra.append(np.array(["a", "bcd"], "T"))
    value = {**samples(), "extra": extra, "": b"a", "__metadata__": b"b", "\udc80": b"c"}
    assert bits(round_trip(value)) == bits(value)
    assert round_trip(np.longdouble(1) / 3) == np.longdouble(1) / 3  # Its padding may be anything.


DTYPES = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
VALUES = st.recursive(
    LEAVES
    | st.floats()
    | st.complex_numbers()
    | arrays.arrays(DTYPES | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(VALUES)
def test_any_value_comes_back(value):
    assert bits(round_trip(value)) == bits(value)


def test_arrays_come_back_writable():
    assert round_trip(np.zeros(2)).flags.writeable


def test_the_safetensors_library_reads_the_arrays():
    weights = {"a": np.ones(3, np.int8), "b": np.eye(2), "c": np.array(True)}
    loaded = safetensors.numpy.load(packed({"model": weights})[1])
    assert {name: bits(loaded[f"model/{name}"]) for name in weights} == {
        name: bits(array) for name, array in weights.items()
    }


def test_format_1_stays_readable(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE, tmp_path / "roundel-00000001")
    monkeypatch.setenv("ROUNDEL_CHECKPOINT_DIR", str(tmp_path))
    state = ObjectState(lambda obj: obj, lambda: 0, step=0, values=None)
    run_fn(lambda state: None, None)(state)
    assert state.step == 7
    assert bits(state.values) == bits(samples())


@pytest.mark.parametrize(
    "value", [Point(1), np.ma.array([1], mask=[True]), np.zeros(1, [("a", "O")])]
)
def test_other_types_need_pickle(value):
    with pytest.raises(CheckpointError, match=r"a/0 .*--checkpoint-allow-pickle"):
        packed({"a": [value]})
    assert repr(round_trip(value, allow_pickle=True)) == repr(value)


def test_whatever_depth_is_written_can_be_read():
    value = np.zeros(1, [("a", "i1")])
    with pytest.raises(CheckpointError, match="nested more than 100"):
        for _ in range(101):
            assert bits(round_trip(value)) == bits(value)
            value = {0: value}


def test_a_value_may_not_contain_itself():
    loop = []
    loop.append(loop)
    with pytest.raises(CheckpointError, match="contains itself"):
        packed(loop, allow_pickle=True)


def test_the_writer_keeps_to_the_readers_limit(monkeypatch):
    monkeypatch.setattr(_format, "MAX_VALUES_BYTES", 100)
    with pytest.raises(CheckpointError, match="at most 100"):
        packed(list(range(100)))


@pytest.mark.parametrize(
    "document",
    [
        {"numpy.array": {"data": ["a", "|O", [1]]}},
        {"numpy.array": {"data": ["a", [{"tuple": ["x", "|O"]}], [1]]}},
        {"numpy.array": {"data": ["a", "finfo", [1]]}},
        {"numpy.array": {"data": ["a", "uint8", [2**40]]}},
        {"numpy.array": {"data": ["a", "uint8", [-1]]}},
        [{"bytes": {"data": ["a", "uint8", [8]]}}] * 2,
        *({form: ENDLESS} for form in CORE_FORMS),
        {"numpy.array": ["O", [1], ENDLESS]},
        {"numpy.array": ["O", ENDLESS, []]},
        {"defaultdict": ["eval", {"dict": []}]},
        json.loads("[" * 200 + "]" * 200),
    ],
)
def test_nonsense_is_damage(document):
    with pytest.raises(Damaged):
        _values.decode(document, {"a": np.ones(8, np.uint8)}, False)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of odd names for dtypes.
@pytest.mark.parametrize("rounds", [500, pytest.param(30_000, marks=pytest.mark.slow)])
def test_fuzzed_contents_load_or_are_refused(rounds):
    """Behind the checksums, as in a file that someone has made by hand."""
    chance = random.Random(1)
    document, content = packed(samples())
    parts = [node[key] for node, key in places(document)] + [2**62, -1, "O", "V0", 1e300]
    outcomes = Counter()
    for _ in range(rounds):
        changed, data = copy.deepcopy(document), bytearray(content)
        if chance.random() < 0.3:
            data[chance.randrange(len(data))] = chance.randrange(256)
        else:
            node, key = chance.choice(list(places(changed)))
            node[key] = chance.choice(parts)
            if isinstance(node, dict) and chance.random() < 0.5:
                node[chance.choice([*CORE_FORMS, "pickle", "new"])] = node.pop(key)
        try:
            _values.decode(changed, _arrays.deserialize(bytes(data)), False)
            outcomes["loaded"] += 1
        except (CheckpointError, Damaged) as error:
            outcomes[type(error)] += 1
    assert len(outcomes) == 3


def test_a_flipped_bit_never_changes_what_is_read(tmp_path):
    chance = random.Random(1)
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    expected = bits(_values.decode(*_format.read(folder), False))
    for name in _format.FILES * 50:
        original = (folder / name).read_bytes()
        data = bytearray(original)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        (folder / name).write_bytes(data)
        with contextlib.suppress(CheckpointError, Damaged):
            contents = _format.read(folder)
            assert name == _format.MANIFEST  # Its time of writing, or its white space.
            assert bits(_values.decode(*contents, False)) == expected
        (folder / name).write_bytes(original)
