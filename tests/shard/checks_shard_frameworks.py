"""Frameworks' types. One process plays every rank, as dealing involves no communication."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import torch

import roundel.numpy
from roundel._shard import _Dealer

roundel.numpy.init()


def shares(data, size, even):
    return [_Dealer(index, size, even).deal(data) for index in range(size)]


def items(dataset):
    return [int(item) for item in dataset]


def unknown_length(dataset):
    return dataset.filter(lambda *_: True)


def check_tensors():
    for tensor in torch.arange(5), tf.range(5):
        parts = shares(tensor, 2, even=True)
        assert [type(part) for part in parts] == [type(tensor)] * 2
        assert [items(part) for part in parts] == [[0, 2], [1, 3]]


def check_torch_datasets():
    parts = shares(torch.utils.data.TensorDataset(torch.arange(5)), 2, even=False)
    batches = [next(iter(torch.utils.data.DataLoader(part, batch_size=9))) for part in parts]
    assert [batch.tolist() for (batch,) in batches] == [[0, 2, 4], [1, 3]]
    with pytest.raises(ValueError, match="can't split"):
        shares(torch.utils.data.ChainDataset([]), 2, even=False)


def check_tf_data_deals_like_a_range():
    for length, size, even in itertools.product([0, 6, 7, 8], [1, 3], [True, False]):
        expected = [list(part) for part in shares(length, size, even)]
        known = shares(tf.data.Dataset.range(length), size, even)
        assert [items(part) for part in known] == expected
        assert [len(part) for part in known] == [len(part) for part in expected]
        unknown = shares(unknown_length(tf.data.Dataset.range(length)), size, even)
        assert [items(part) for part in unknown] == expected


def check_tf_data_without_end():
    parts = shares(tf.data.Dataset.range(3).repeat(), 2, even=True)
    assert [items(part.take(3)) for part in parts] == [[0, 2, 1], [1, 0, 2]]


def check_tf_data_keeps_its_structure_and_reads_its_source_once():
    reads = []

    def generate():
        for n in range(5):
            reads.append(n)
            yield ({"words": np.arange(n), "tree": tf.ragged.constant([[n], []])},)

    spec = {
        "words": tf.TensorSpec([None], tf.int64),
        "tree": tf.RaggedTensorSpec([2, None], tf.int32),
    }
    dataset = tf.data.Dataset.from_generator(generate, output_signature=(spec,))
    part = shares(dataset, 2, even=True)[0]
    assert part.element_spec == dataset.element_spec
    assert [(len(item["words"]), item["tree"].to_list()) for (item,) in part] == [
        (0, [[0], []]),
        (2, [[2], []]),
    ]
    assert reads == list(range(5))


def check_tf_data_fills_an_earlier_cache():
    reads = []

    def read(n):
        reads.append(n)
        return n

    source = tf.data.Dataset.range(5).map(lambda n: tf.numpy_function(read, [n], tf.int64))
    part = shares(source.cache(), 2, even=True)[0]
    assert items(part) == items(part) == [0, 2]
    assert reads == list(range(5))


def check_tf_data_inside_a_function():
    @tf.function(autograph=False)
    def total(length):
        part = shares(tf.data.Dataset.range(length), 2, even=True)[0]
        return part.reduce(np.int64(0), tf.add)

    assert total(tf.constant(5, tf.int64)) == 0 + 2
