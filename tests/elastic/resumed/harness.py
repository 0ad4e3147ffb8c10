"""Arguments: a folder, and "first" or "second", for the two jobs of a test."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

FOLDER, IS_SECOND = Path(sys.argv[1]), sys.argv[2] == "second"


class Stopped(Exception):
    pass


def compare(hvd, name, build, advance, weights, changed=None, message=None):
    """`build(seed)` makes a state with a `step`, and `advance(state)` trains it for one step.

    The first job trains one state to the end, and another until step 4, which it doesn't commit.
    The second starts from other weights, after `changed()` has been refused with `message`.
    """

    @hvd.elastic.run
    def train(state, stop_at=None):
        first = state.step
        while state.step < 6:
            advance(state)
            state.step += 1
            if state.step == stop_at:
                raise Stopped
            state.commit()
        return first, [np.asarray(each).tobytes() for each in weights(state)]

    expected = FOLDER / f"{name}.{hvd.rank()}"
    os.environ.pop("ROUNDEL_CHECKPOINT_DIR", None)
    if not IS_SECOND:
        expected.write_bytes(pickle.dumps(train(build(0))[1]))
    os.environ["ROUNDEL_CHECKPOINT_DIR"] = str(FOLDER / name)
    if not IS_SECOND:
        with pytest.raises(Stopped):
            train(build(0), stop_at=4)
        return None
    if changed:
        with pytest.raises(RuntimeError, match=message):
            train(changed())
    state = build(1)
    first, found = train(state)
    assert first == 3
    assert found == pickle.loads(expected.read_bytes())
    print(name, "has the same bits")
    return state
