"""What a rank of `roundel.launch.run` executes. The call and the result go through descriptors."""

import mmap
import os
import pickle
import sys

import cloudpickle

from roundel.launch.environment import CALL_FDS


def _main() -> None:
    call_fd, result_fd = map(int, os.environ.pop(CALL_FDS).split())
    os.set_inheritable(result_fd, False)
    # A map has a position of its own, which the descriptor would share with the other ranks.
    with mmap.mmap(call_fd, 0, access=mmap.ACCESS_READ) as call:
        os.close(call_fd)
        # Functions of importable modules travel by name, so look where the caller looks.
        callers_path = pickle.load(call)
        sys.path[:] = callers_path + [entry for entry in sys.path if entry not in callers_path]
        func, args, kwargs = pickle.load(call)
    result = cloudpickle.dumps(func(*args, **kwargs))
    with os.fdopen(result_fd, "wb") as file:
        file.write(result)


if __name__ == "__main__":
    _main()
