"""Seeded property tests. Every rank draws all ranks' inputs, and so knows what to expect."""

import os

import numpy as np
import numpy_model as model

import roundel.numpy as hvd

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
ROUNDS = int(os.environ.get("PROPERTY_ROUNDS", 12))
CASES_PER_ROUND = 25
DIGESTS = {}


def my_rows(array, process_set=hvd.global_process_set):
    return None if array is None else np.array_split(array, process_set.size())[process_set.rank()]


class Case:
    """One random operation among `members`."""

    def __init__(self, seed, process_set):
        self.rng = np.random.default_rng(seed)
        self.name, self.process_set = str(seed), process_set
        self.members = process_set.ranks
        self.me = process_set.rank()
        self.grouped = self.rng.random() < 0.4
        count = self.rng.integers(0, 5) if self.grouped else 1
        self.dtypes = [model.DTYPES[index] for index in self.rng.integers(17, size=count)]
        self.shapes = [model.random_shape(self.rng) for _ in self.dtypes]
        self.in_place, self.arguments, self.splits = False, {}, None
        self.leeways = None
        kinds = ["allreduce", "allreduce", "allgather", "broadcast", "alltoall", "reducescatter"]
        self.kind = str(self.rng.choice(kinds))
        inputs, self.expected = getattr(self, self.kind)()
        own = np.random.default_rng([*seed, RANK])
        self.inputs = [each[self.me] for each in inputs]
        self.views = [model.random_view(own, each) for each in self.inputs]

    def draw(self, ragged=False):
        """For each tensor of the group, every member's input."""

        def shape_of(shape):
            return (int(self.rng.integers(shape[0] + 1)), *shape[1:]) if ragged and shape else shape

        return [
            [model.random_array(self.rng, dtype, shape_of(shape)) for _ in self.members]
            for dtype, shape in zip(self.dtypes, self.shapes, strict=True)
        ]

    def reduce(self, ops):
        self.arguments = model.random_reduction(self.rng, self.dtypes, ops)
        inputs, arguments = self.draw(), self.arguments.values()
        self.leeways = [model.leeway(each, *arguments, ranks=self.members) for each in inputs]
        return inputs, [model.reduced(each, *arguments) for each in inputs]

    def allreduce(self):
        self.in_place = self.rng.random() < 0.5
        return self.reduce(model.UFUNCS)

    def reducescatter(self):
        self.shapes = [shape or (1,) for shape in self.shapes]
        inputs, sums = self.reduce([hvd.Sum, hvd.Average])
        self.leeways = [my_rows(each, self.process_set) for each in self.leeways]
        return inputs, [my_rows(each, self.process_set) for each in sums]

    def allgather(self):
        inputs = self.draw(ragged=True)
        return inputs, [np.concatenate([np.atleast_1d(part) for part in each]) for each in inputs]

    def broadcast(self):
        self.in_place = self.rng.random() < 0.5
        root = self.rng.integers(len(self.members))
        self.arguments = {"root_rank": self.members[root]}
        inputs = self.draw()
        return inputs, [each[root] for each in inputs]

    def alltoall(self):
        self.grouped = False
        self.dtypes = self.dtypes[:1] or [np.dtype("f4")]
        self.shapes = [model.random_shape(self.rng) or (7,)]
        inputs = self.draw(ragged=True)
        # The rows after the last cut go nowhere.
        cuts = [
            np.sort(self.rng.integers(len(each) + 1, size=len(self.members))) for each in inputs[0]
        ]
        received = [np.split(each, cut)[self.me] for each, cut in zip(inputs[0], cuts, strict=True)]
        self.arguments = {"splits": np.diff(cuts[self.me], prepend=0)}
        self.splits = [len(each) for each in received]
        return inputs, [np.concatenate(received)]

    def call(self, suffix):
        form = "grouped_" * self.grouped + self.kind + suffix + "_" * self.in_place
        views = [view for view, _ in self.views]
        return getattr(hvd, form)(
            views if self.grouped else views[0],
            name=self.name,
            process_set=self.process_set,
            **self.arguments,
        )

    def verify(self, result):
        note = f"case {self.name}: {self.kind} {self.arguments} {self.dtypes} {self.shapes}"
        if self.splits is not None:
            result, received_splits = result
            model.assert_same(received_splits, np.array(self.splits, np.int32), note=note)
        results = result if self.grouped else [result]
        if self.kind == "allreduce":
            DIGESTS[self.name] = [model.digest(each) for each in results]
        leeways = self.leeways or [None] * len(results)
        for got, expected, within, given, (view, whole) in zip(
            results, self.expected, leeways, self.inputs, self.views, strict=True
        ):
            model.assert_same(got, expected, note, within)
            assert (got is view) == self.in_place, note
            if not self.in_place:
                model.assert_same(view, given, note=note)
            view[...] = 0
            assert not whole.any(), f"{note}: a neighbour was overwritten"


def check_blocking_operations_match_numpy():
    for number in range(ROUNDS * CASES_PER_ROUND // 2):
        case = Case((1, SIZE, number), hvd.global_process_set)
        case.verify(case.call(""))
    model.assert_ranks_agree(DIGESTS)


def check_any_order_of_submission_in_overlapping_sets():
    subsets = {tuple(range(SIZE)[part]) for part in (np.s_[1:], np.s_[:-1], np.s_[::2])}
    added = [hvd.add_process_set(ranks) for ranks in sorted(subsets) if 0 < len(ranks) < SIZE]
    sets = [hvd.global_process_set, *added]
    own = np.random.default_rng(RANK)
    for turn in range(ROUNDS):
        cases = [
            Case((2, SIZE, turn, number), sets[number % len(sets)])
            for number in range(CASES_PER_ROUND)
            if sets[number % len(sets)].included()
        ]
        handles = [(case, case.call("_async")) for case in own.permutation(cases)]
        for index in own.permutation(len(handles)):
            case, handle = handles[index]
            case.verify(hvd.synchronize(handle))
    model.assert_ranks_agree(DIGESTS)
    for process_set in added:
        hvd.remove_process_set(process_set)


def check_messages_of_many_slots():
    rng = np.random.default_rng(3)
    # Every rank holds all inputs, so a large job takes fewer rows.
    rows = SIZE * min(1100, 1500 * ROUNDS // SIZE**2 + 1)
    for dtype in (np.dtype("f4"), model.NARROW[1]):
        inputs = [model.random_array(rng, dtype, (rows, 613)) for _ in range(SIZE)]
        mine, mean = inputs[RANK], model.reduced(inputs, hvd.Average)
        within = model.leeway(inputs, hvd.Average)
        for got in (hvd.allreduce(mine), hvd.allreduce_(np.asfortranarray(mine))):
            model.assert_same(got, mean, within=within)
            model.assert_ranks_agree({"mean": model.digest(got)})
        model.assert_same(hvd.reducescatter(mine), my_rows(mean), within=my_rows(within))
        model.assert_same(hvd.allgather(mine), np.concatenate(inputs))
        model.assert_same(hvd.broadcast(mine, SIZE - 1), inputs[-1])
        shares = [np.split(each, SIZE)[RANK] for each in inputs]
        model.assert_same(hvd.alltoall(mine), np.concatenate(shares))


def check_joined_ranks_add_nothing():
    """The ranks join in their order, and so whole hosts do."""
    rng, digests = np.random.default_rng(4), {}
    for first in range(0, RANK + 1, 1 + SIZE // 6):
        for op in model.UFUNCS:
            for length in (3, 70_000):
                inputs = [rng.normal(size=length) for _ in range(first, SIZE)]
                got = hvd.allreduce(inputs[RANK - first], op=op)
                within = model.leeway(inputs, op, size=SIZE)
                model.assert_same(got, model.reduced(inputs, op, size=SIZE), within=within)
                digests[first, op, length] = model.digest(got)
    assert hvd.join() in range(SIZE)
    model.assert_ranks_agree(digests)
    assert hvd.allreduce(1, op=hvd.Sum) == SIZE
