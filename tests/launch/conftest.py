import subprocess
import sys
import textwrap

import pytest


class Launcher:
    """Runs the real command in a folder of its own."""

    def __init__(self, folder):
        self._folder = folder
        self.started = []

    def start(self, *words, python=None, **options):
        """`python` is the ranks' program, in which `rank` and a few modules are defined."""
        if python is not None:
            head = "import os, signal, sys, time\nrank = int(os.environ['HOROVOD_RANK'])\n"
            words += (sys.executable, "-c", head + textwrap.dedent(python))
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        command = [sys.executable, "-m", "roundel", "run", *words]
        self.started.append(subprocess.Popen(command, cwd=self._folder, **(streams | options)))
        return self.started[-1]

    def run(self, *words, text=True, **options):
        process = self.start(*words, text=text, **options)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


@pytest.fixture
def launcher(tmp_path):
    made = Launcher(tmp_path)
    yield made
    for process in made.started:
        with process:
            process.kill()
