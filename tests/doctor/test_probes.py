"""`roundel doctor` on this machine: its real frameworks, and some that misbehave."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from roundel.doctor.facts import Gpu
from roundel.doctor.probe import probe

DOCTOR = [sys.executable, "-m", "roundel", "doctor"]
# Those depend on the container that the tests run in, and on its GPUs.
OF_THE_HOST = {"small-shm", "cpu-only-build", "no-access", "libraries"}
START_A_DAEMON = """
    import os, pathlib, signal, time
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pathlib.Path(__file__).with_name("new").write_text(str(os.getpid()))
        pathlib.Path(__file__).with_name("new").rename(pathlib.Path(__file__).with_name("pid"))
        time.sleep(200)
    while not pathlib.Path(__file__).with_name("pid").exists():
        time.sleep(0.01)
"""


def doctor(*words, **variables):
    environ = {**os.environ, **variables}
    return subprocess.run(
        [*DOCTOR, *words], env=environ, capture_output=True, text=True, timeout=280
    )


def packages(folder, **sources):
    for name, source in sources.items():
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def has_ended(pid_file):
    return not Path("/proc", pid_file.read_text()).exists()


@pytest.mark.heavy
def test_the_real_frameworks_compute_here():
    done = doctor("--json", "--timeout", "250", SECRET_TOKEN="hunter2")
    report = json.loads(done.stdout)
    probes = {each["name"]: each for each in report["machine"]["frameworks"]}
    assert list(probes) == ["torch", "tensorflow", "jax"]
    for each in probes.values():
        assert (each["failure"], each["computes_on_cpu"]) == ("", True)
        assert each["version"][0].isdigit()
    assert report["machine"]["mpi"]["library"] == "MPICH"
    assert {
        each["code"] for each in report["findings"] if each["severity"] != "info"
    } <= OF_THE_HOST
    assert (done.returncode == 0) == report["ok"]
    assert done.stderr == ""
    assert "hunter2" not in done.stdout


def test_a_broken_installation(tmp_path):
    variables = packages(
        tmp_path,
        torch="import os; print('{\"ok\": noise'); os.write(2, b'\\xff boom'); os.abort()",
        tensorflow="raise ImportError('libcudnn.so.9: cannot open shared object file')",
        jax="import os; os._exit(0)",
        horovod="raise SystemExit('The doctor must not import this.')",
    )
    metadata = tmp_path / "horovod-0.28.1.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: horovod\nVersion: 0.28.1\n")
    mpiexec = tmp_path / "mpiexec"
    mpiexec.write_text("#!/bin/sh\necho 'mpiexec (Open MPI) 5.0.11'\n")
    mpiexec.chmod(0o755)
    done = doctor(PATH=f"{tmp_path}:{os.environ['PATH']}", OMP_NUM_THREADS="9999", **variables)
    assert (done.returncode, done.stderr) == (1, "")
    for words in (
        "error: PyTorch doesn't work",
        "crashed with SIGABRT while loading",
        "boom",
        "error: TensorFlow can't load its libraries",
        "exited with status 0 while loading",
        "Horovod 0.28.1 is installed ",  # Over ours, or beside it if an editable install wins.
        f"{mpiexec} (Open MPI) offers PMIx",
        "OMP_NUM_THREADS=9999",
    ):
        assert words in done.stdout


def test_a_hang_with_endless_output_is_cut_off(tmp_path):
    variables = packages(tmp_path, torch="while True: print('x' * 1000)")
    found = probe("torch", {**os.environ, **variables}, 0.5)
    assert (found.has_hung, found.failure) == (True, "ran out of its 0.5 s while loading")
    assert len(found.log) <= 1 << 16


def test_no_process_outlives_a_probe(tmp_path):
    variables = packages(tmp_path, torch=START_A_DAEMON + "    raise ValueError('Enough')")
    assert probe("torch", {**os.environ, **variables}, 200).failure.endswith("ValueError: Enough")
    assert has_ended(tmp_path / "torch/pid")


@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 9])
def test_no_process_outlives_a_doctor_that_is_killed(tmp_path, number):
    variables = packages(tmp_path, torch=START_A_DAEMON + "    time.sleep(200)")
    # A shell's background jobs, which pytest may be, ignore SIGINT.
    command = ["env", "--default-signal", *DOCTOR, "--framework", "torch"]
    with subprocess.Popen(command, env={**os.environ, **variables}) as process:
        while not (tmp_path / "torch/pid").exists():
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(60) == {2: 130, 9: -9}[number]
    deadline = time.monotonic() + 60
    while not has_ended(tmp_path / "torch/pid"):
        assert time.monotonic() < deadline
        time.sleep(0.05)


DRIVER = """
#include <cstdlib>
#include <cstring>
extern "C" {
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuInit(unsigned) { return std::atoi(std::getenv("INIT")); }
int cuGetErrorName(int, const char** name) { *name = "SYSTEM_NOT_READY"; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int, int gpu) { std::strcpy(name, gpu ? "B" : "A"); return 0; }
int cuDeviceGetAttribute(int* value, int key, int device) {
  *value = key == 75 ? 8 : key == 76 ? 6 * device : key == 16 ? 108 >> 5 * device : -1;
  return 0;
}
}
"""


def test_the_cuda_driver_is_asked_through_its_c_interface(tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    environ = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    found = probe("cuda", environ | {"INIT": "0"}, 200)
    assert (found.cuda, found.gpus) == ("12.8", [Gpu("A", "8.0", 108), Gpu("B", "8.6", 3)])
    found = probe("cuda", environ | {"INIT": "802"}, 200)
    assert found.failure.endswith("cuInit gave 802 SYSTEM_NOT_READY")


@pytest.mark.slow
def test_a_real_limit_on_instructions_is_seen():
    done = doctor("--json", "--framework", "torch", ATEN_CPU_CAPABILITY="default")
    report = json.loads(done.stdout)
    assert report["machine"]["frameworks"][0]["instructions"] in ("DEFAULT", "NO AVX")
    assert any("ATEN_CPU_CAPABILITY=default" in each["evidence"] for each in report["findings"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--timeout", "nan"], "must be a number from 1 to 86400"),
        (["--site", "polaris"], "--site is for a job script"),
        (["--framework", "jax", "job.sh"], "--framework is for the machine"),
    ],
)
def test_bad_arguments_get_one_line(words, message):
    done = doctor(*words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
