"""Running real multi-rank jobs from tests.

Importing a framework takes seconds, so many checks share one job. A file of checks has plain
functions called `check_*`, which every rank runs in order, and a test module turns them into tests:

    test_torch = jobs.checks(__file__, "checks_ops.py", "checks_optimizer.py", sizes=[2, 3])

A file calls `hvd.init()` as it is imported. A check leaves the world as it found it.
"""

import ast
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent


def run(size, *arguments, flags=(), env=None, timeout=120, cwd=None):
    """Runs `python ARGUMENTS` on `size` ranks, and returns the launcher's CompletedProcess."""
    command = [sys.executable, "-m", "roundel", "run", "-np", size, *flags, sys.executable]
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environ = {**os.environ, "PYTHONPATH": path, "TF_CPP_MIN_LOG_LEVEL": "2", **(env or {})}
    with subprocess.Popen(
        [str(word) for word in (*command, *arguments)],
        env=environ,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as launcher:
        try:
            stdout, stderr = launcher.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            launcher.terminate()
            stdout, stderr = launcher.communicate()
            pytest.fail(f"The job took over {timeout} s.\n{stdout[-4000:]}\n{stderr[-8000:]}")
        finally:
            launcher.kill()
    return subprocess.CompletedProcess(command, launcher.returncode, stdout, stderr)


def script(size, source, **options):
    """Like `run`, for a script given as text."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "script.py")
        path.write_text(textwrap.dedent(source))
        return run(size, path, **options)


def succeeded(job):
    """Returns the job, or fails the test with the job's output."""
    assert job.returncode == 0, f"{job.stdout[-4000:]}\n{job.stderr[-8000:]}"
    return job


def checks(beside, *files, sizes=(2,), slow_sizes=(), timeout=280, **options):
    """One test per check and size. Those in `slow_sizes` are left out of `make test`."""
    paths = [Path(beside).parent / file for file in files]
    names = [
        f"{path}::{node.name}"
        for path in paths
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
    ]
    outcomes = {}

    @pytest.mark.parametrize("check", names, ids=lambda name: name.split("::check_")[1])
    @pytest.mark.parametrize(
        "size", [*sizes, *(pytest.param(size, marks=pytest.mark.slow) for size in slow_sizes)]
    )
    @pytest.mark.timeout(timeout + 20)
    def test(request, size, check):
        if (size, check) not in outcomes:
            selected = [
                item.callspec.params["check"]
                for item in request.session.items
                if getattr(item, "function", None) is test and item.callspec.params["size"] == size
            ]
            remaining = [name for name in selected if (size, name) not in outcomes]
            for name, failure in _run_checks(size, remaining, timeout, options).items():
                outcomes[size, name] = failure
        if outcomes[size, check]:
            pytest.fail(outcomes[size, check], pytrace=False)

    return test


def _run_checks(size, names, timeout, options):
    """Maps each check that was reached to its failure, or to None. The first failure ends a job."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "checks.json").write_text(json.dumps(names))
        try:
            job = run(size, SUPPORT / "run_checks.py", folder, timeout=timeout, **options)
            failure = f"{job.stdout[-4000:]}\n{job.stderr[-12000:]}" if job.returncode else None
        except pytest.fail.Exception as timed_out:
            failure = str(timed_out)
        counts = [Path(folder, f"passed.{rank}") for rank in range(size)]
        if not all(count.exists() for count in counts):
            return dict.fromkeys(names, f"The job did not start.\n{failure}")
        passed = min(count.stat().st_size for count in counts)
    outcomes = dict.fromkeys(names[:passed])
    if failure or passed < len(names):
        outcomes[names[min(passed, len(names) - 1)]] = failure or "The ranks exited early."
    return outcomes
