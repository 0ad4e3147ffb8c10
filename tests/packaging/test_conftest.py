"""The suite's own rules: a skip is a failure, and a marker can tie a test to one environment."""

import shutil
import subprocess
import sys

import jobs

TESTS = """
import pytest

def test_skips(): pytest.skip()

@pytest.mark.xfail
def test_expects_to_fail(): assert False

@pytest.mark.gpu
def test_needs_a_gpu(): pytest.skip()

@pytest.mark.newest
def test_newest(): pass

@pytest.mark.oldest
def test_oldest(): pass
"""


def run_pytest(folder, source):
    shutil.copy(jobs.ROOT / "tests/conftest.py", folder)
    shutil.copy(jobs.ROOT / "pyproject.toml", folder)
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "test_it.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_only_a_test_for_a_gpu_may_skip(tmp_path):
    run = run_pytest(tmp_path, TESTS)
    assert run.returncode == 1
    assert "2 failed, 1 passed, 1 skipped, 1 deselected" in run.stdout


def test_a_module_may_not_skip(tmp_path):
    run = run_pytest(tmp_path, "import pytest; pytest.importorskip('no_such_module')")
    assert run.returncode == 2
    assert "Only a test marked `gpu` may be skipped" in run.stdout
