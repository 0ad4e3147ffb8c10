"""Times the real Horovod and Roundel on the same scripts, in turns, on 2 ranks bound to cores.

    python benchmarks/versus_horovod.py --horovod-env .envs/horovod

The exit status is 1 when a ratio is below its target. docs/performance.md explains the method.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from stopwatch import duration, medians, prepare_folder

HERE = Path(__file__).parent
RANKS = 2
# How many times as fast as Horovod each case should be.
TARGETS = {
    "4 B": 30,
    "64 KiB": 15,
    "1 MiB": 4,
    "16 MiB": 1.8,
    "128 MiB": 2.5,
    "ResNet-50, asynchronous": 3,
    "ResNet-50, grouped": 3,
    "TensorFlow, 100 side by side": 1,
    "TensorFlow, 20 in a chain": 1,
}


def time_cases(launcher: list[str], script: Path, path: str) -> dict[str, float]:
    """Runs one job, and returns the seconds that each of its cases takes."""
    environ = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    with tempfile.TemporaryDirectory() as folder:
        prepare_folder(Path(folder))
        command = [*launcher, str(script), folder]
        job = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=900)
        if job.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{job.stdout}{job.stderr}")
        return medians(Path(folder), RANKS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--horovod-env", type=Path, required=True, help="a prefix with Horovod")
    parser.add_argument("--runs", type=int, default=3, help="jobs to take the median of")
    parser.add_argument("--only", choices=["torch", "tensorflow"], help="time one framework")
    arguments = parser.parse_args()
    programs = arguments.horovod_env.resolve() / "bin"
    if not (programs / "mpiexec").exists():
        parser.error(f"{programs} has no mpiexec. `make bench` makes the environment.")
    peers = {
        "Horovod": (
            ["mpiexec", "-n", str(RANKS), "-bind-to", "core", str(programs / "python")],
            f"{programs}{os.pathsep}{os.environ['PATH']}",
        ),
        "Roundel": (
            [sys.executable, "-m", "roundel", "run", "-np", str(RANKS), sys.executable],
            os.environ["PATH"],
        ),
    }
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for framework in [arguments.only] if arguments.only else ["torch", "tensorflow"]:
        for run in range(arguments.runs):
            for peer, (launcher, path) in peers.items():
                print(f"{framework}, run {run + 1} of {arguments.runs}: {peer}", file=sys.stderr)
                script = HERE / f"time_{framework}.py"
                for case, seconds in time_cases(launcher, script, path).items():
                    times[case][peer].append(seconds)

    print("| Case | Horovod | Roundel | Times as fast | Target |\n|---|--:|--:|--:|--:|")
    missed = False
    for case, by_peer in times.items():
        theirs, ours = (statistics.median(by_peer[peer]) for peer in peers)
        missed |= theirs / ours < TARGETS[case]
        cells = case, duration(theirs), duration(ours), f"{theirs / ours:.1f}", TARGETS[case]
        print("|", " | ".join(map(str, cells)), "|")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
