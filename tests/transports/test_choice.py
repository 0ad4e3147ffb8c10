import sys

import jobs
import pytest

from roundel.core.settings import SettingError, Settings
from roundel.core.transports import choice

test_in_a_job = jobs.checks(
    __file__, "checks_choice.py", hosts=[1, 1], mpi="mpich", launcher=["mpiexec", "-n", 2]
)


@pytest.mark.parametrize(
    ("without", "asked", "expected"),
    [([], "", "mpi"), ([], "gloo", "gloo"), (["mpi4py"], "", "gloo"), (["torch"], "MPI", "mpi")],
)
def test_the_launchers_choice(monkeypatch, without, asked, expected):
    for name in without:
        monkeypatch.setitem(sys.modules, name, None)
    assert choice.for_launcher({"HOROVOD_CPU_OPERATIONS": asked}) == expected


def test_the_launcher_needs_a_way_to_start_mpi(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert choice.for_launcher({"PATH": str(tmp_path)}) == "gloo"
    (tmp_path / "srun").touch(0o700)
    assert choice.for_launcher({"PATH": str(tmp_path)}) == "gloo"
    assert choice.for_launcher({"PATH": str(tmp_path), "SLURM_JOB_ID": "1"}) == "mpi"


def test_the_launcher_gives_the_install_commands(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match=r"pip install mpi4py mpich.*\n.*pip install torch"):
        choice.for_launcher({})


HOOK = """
import sys
class Refuse:
    def find_spec(self, name, *_):
        if name in ("mpi4py", "torch"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Refuse())
"""


@pytest.mark.parametrize(
    "files",
    [{"sitecustomize": HOOK}, dict.fromkeys(["mpi4py", "torch"], "raise ImportError('broken')")],
    ids=["refused", "broken"],
)
def test_packages_that_cannot_be_imported_count_as_missing(tmp_path, files):
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    source = """
        import roundel.numpy as hvd
        assert not hvd.mpi_built() and not hvd.ccl_built()
        hvd.init()
    """
    options = {"mpi": "mpich", "launcher": ["mpiexec", "-n", 2], "hosts": [1, 1]}
    job = jobs.script(2, source, env={"PYTHONPATH": str(tmp_path)}, **options)
    assert "pip install mpi4py mpich" in job.stderr and "pip install torch" in job.stderr


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("HOROVOD_CPU_OPERATIONS", "ccl", "oneCCL serves XPU tensors only"),
        ("ROUNDEL_CPU_OPERATIONS", "nccl", "must be one of MPI, GLOO"),
        ("HOROVOD_CONTROLLER", "ccl", "must be one of MPI, GLOO"),
        ("HOROVOD_FUSION_THRESHOLD", "64MB", "a whole number"),
    ],
)
def test_a_bad_setting_is_named(name, value, text):
    with pytest.raises(SettingError, match=f"{name} .*{text}"):
        Settings.read({name: value})


@pytest.mark.parametrize("level", ["WARNING", "INFO"])
def test_a_job_on_one_host_loads_no_transport_and_is_quiet(level):
    source = """
        import sys, threading, roundel.numpy as hvd
        hvd.init()
        assert hvd.gloo_enabled() and not hvd.mpi_enabled()
        assert not {"mpi4py", "torch"} & sys.modules.keys()
        assert "roundel-carrier" not in [thread.name for thread in threading.enumerate()]
        assert "libmpi" not in open("/proc/self/maps").read()
    """
    env = {"HOROVOD_LOG_LEVEL": level, "HOROVOD_LOG_HIDE_TIME": "1"}
    job = jobs.succeeded(jobs.script(2, source, env=env))
    line = "[0]<stderr>:roundel: 2 ranks on 1 host: shared memory\n"
    assert job.stderr == line * (level == "INFO")
