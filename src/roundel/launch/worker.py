"""What a rank of `roundel.launch.run` executes. Its argument is the job's private folder."""

import pickle
import sys
from pathlib import Path

import cloudpickle

from roundel.launch.environment import get_env_rank_and_size


def _main(folder: Path) -> None:
    rank, _ = get_env_rank_and_size()
    with (folder / "call").open("rb") as call:
        # Functions of importable modules travel by name, so look where the caller looks.
        callers_path = pickle.load(call)
        sys.path[:] = callers_path + [entry for entry in sys.path if entry not in callers_path]
        func, args, kwargs = pickle.load(call)
    (folder / f"result.{rank}").write_bytes(cloudpickle.dumps(func(*args, **kwargs)))


if __name__ == "__main__":
    _main(Path(sys.argv.pop()))
