"""Starting MPI, and sharing it with a script."""

import socket
import textwrap

import jobs
import pytest

from roundel.core import mpi

LIBRARIES = ["mpich", pytest.param("openmpi", marks=pytest.mark.cluster)]


def mpiexec(size, source, mpi="mpich", **options):
    source = "import sys, roundel.numpy as hvd\n" + textwrap.dedent(source)
    return jobs.script(size, source, mpi=mpi, launcher=["mpiexec", "-n", size], **options)


test_with_mpi4py = jobs.checks(
    __file__,
    "checks_mpi4py.py",
    hosts=[2, 2],
    launcher=["mpiexec", "-n", 4],
    layouts={
        "mpich": {"mpi": "mpich"},
        "openmpi": {"mpi": "openmpi", "marks": pytest.mark.cluster},
    },
)

SRUN = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
LAUNCHERS = {
    "srun none": SRUN,
    "srun pmi2": {**SRUN, "PMI_FD": "open", "PMI_SIZE": "4"},
    "srun pmix": {**SRUN, "PMIX_NAMESPACE": "slurm.pmix.3.0"},
    "hydra": {"PMI_FD": "open", "PMI_SIZE": "4"},
    "a child of hydra's task": {"PMI_FD": "999", "PMI_SIZE": "4"},
    "hydra in a step of 2": {**SRUN, "SLURM_STEP_NUM_TASKS": "2", "PMI_FD": "open"},
    "prte": {"PMIX_NAMESPACE": "prterun-head-1@1", "OMPI_COMM_WORLD_SIZE": "4"},
    "torchrun in a step of 2": {**SRUN, "SLURM_STEP_NUM_TASKS": "2", "PMIX_NAMESPACE": "s"},
    "pals": {"PALS_APID": "a", "PALS_RANKID": "0", "PMI_RANK": "0"},
    "pals pmix": {"PALS_APID": "a", "PALS_RANKID": "0", "PMIX_NAMESPACE": "a"},
}
PMI = {"srun pmi2", "hydra", "hydra in a step of 2"}
PMIX = {"srun pmix", "prte", "pals pmix"}


@pytest.mark.parametrize(
    ("library", "expected", "plugin"),
    [
        (mpi.Library.named("MPICH"), PMI, "pmi2"),
        (mpi.Library.named("MPICH", has_pmix=True), PMI | PMIX, "pmix"),
        (mpi.Library.named("Open MPI"), PMIX, "pmix"),
        (mpi.Library.named("Cray MPICH"), PMI | {"pals", "pals pmix"}, "cray_shasta"),
    ],
)
def test_which_library_starts_under_which_launcher(library, expected, plugin):
    with socket.socket(socket.AF_UNIX) as manager:
        fits = set()
        for name, environ in LAUNCHERS.items():
            environ = {k: str(manager.fileno()) if v == "open" else v for k, v in environ.items()}
            if mpi.launcher_obstacle(library, 4, environ) is None:
                fits.add(name)
    assert fits == expected
    assert f"`srun --mpi={plugin}`" in mpi.launcher_obstacle(library, 4, SRUN)


@pytest.mark.parametrize(
    ("library", "plugin", "works"),
    [
        ("mpich", "pmi2", True),
        ("mpich", "pmix", False),
        ("mpich", "none", False),
        ("openmpi", "pmix", True),
        ("openmpi", "pmi2", False),
    ],
)
def test_under_srun_mpi_starts_only_where_it_can(lab, library, plugin, works):
    source = """
        import os, roundel.numpy as hvd
        os.environ["HOROVOD_CPU_OPERATIONS"] = "mpi"
        try:
            hvd.init()
        except hvd.HorovodInternalError as error:
            print(error)
            del os.environ["HOROVOD_CPU_OPERATIONS"]
            hvd.init()
        assert hvd.allreduce(1, op=hvd.Sum) == 2
    """
    launcher = ["srun", "-N2", "-n2", f"--mpi={plugin}"]
    job = jobs.succeeded(jobs.script(2, source, lab=lab, mpi=library, launcher=launcher))
    (line,) = job.stderr.splitlines()
    assert ("Gloo between hosts" not in line) == works
    assert ("MPI: on n1, n2" in job.stdout and "--mpi=pmi" in job.stdout) == (not works)


@pytest.mark.parametrize("library", LIBRARIES)
def test_under_mpiexec_on_one_host_a_script_can_use_mpi(library):
    source = """
        hvd.init()
        assert hvd.mpi_enabled() and hvd.mpi_threads_supported() and not hvd.gloo_enabled()
        assert "mpi4py.MPI" not in sys.modules
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allreduce(1) == hvd.allreduce(1, op=hvd.Sum) == 2
    """
    assert jobs.succeeded(mpiexec(2, source, library)).stderr == ""


def test_init_starts_mpi_for_a_script_that_leaves_that_to_it():
    source = """
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        hvd.init()
        assert MPI.COMM_WORLD.allreduce(1) == 2
    """
    assert jobs.succeeded(mpiexec(2, source)).stderr == ""


@pytest.mark.parametrize("lines", ["IMPORT; hvd.init()", "hvd.init(); IMPORT"])
def test_mpi4py_without_mpiexec_gets_one_warning(lines):
    source = "import roundel.numpy as hvd; " + lines.replace("IMPORT", "from mpi4py import MPI")
    job = jobs.succeeded(
        jobs.script(2, source + "; assert not hvd.mpi_enabled()", flags=["--gloo"])
    )
    (line,) = job.stderr.splitlines()
    assert "has 1 of the job's 2 ranks. Start it with `roundel run --mpi`" in line


def test_mpich_starts_under_hydra_although_an_outer_srun_offers_pmix():
    job = mpiexec(2, "hvd.init()", hosts=[1, 1], env={"PMIX_NAMESPACE": "slurm.pmix.3.0"})
    assert "MPICH between hosts" in jobs.succeeded(job).stderr


@pytest.mark.slow
def test_a_smaller_world_never_waits_for_ever_for_the_others_to_start_mpi():
    source = """
        import os, time
        if os.environ["HOROVOD_RANK"] == "2":
            time.sleep(100)
        os.environ["HOROVOD_START_TIMEOUT"] = "5"
        hvd.init([0, 1])
    """
    source = "import roundel.numpy as hvd" + textwrap.dedent(source)
    job = jobs.script(3, source, flags=["--mpi"], mpi="mpich", timeout=60)
    assert job.returncode != 0 and "so MPI did not start" in job.stderr


def test_threads_can_be_disabled():
    source = """
        hvd.init()
        assert hvd.mpi_enabled() and not hvd.mpi_threads_supported()
        assert hvd.allreduce(1, op=hvd.Sum) == 2
    """
    jobs.succeeded(mpiexec(2, source, hosts=[1, 1], env={"HOROVOD_MPI_THREADS_DISABLE": "1"}))


def test_a_thread_level_that_is_too_low_is_named():
    source = """
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI
        try:
            hvd.init()
        except hvd.HorovodInternalError as error:
            print(error)
    """
    job = mpiexec(2, source, hosts=[1, 1], env={"HOROVOD_CPU_OPERATIONS": "mpi"})
    assert jobs.succeeded(job).stdout.count('thread level "funneled"') == 2


@pytest.mark.slow
@pytest.mark.parametrize("package", ["scipy.stats", "keras"])
def test_mpich_starts_under_srun_after_a_large_import(lab, package):
    source = f"import {package}, roundel.numpy as hvd; hvd.init(); assert hvd.allreduce(2.0) == 2"
    job = jobs.script(2, source, lab=lab, mpi="mpich", launcher=["srun", "-N2", "--mpi=pmi2"])
    assert "MPICH between hosts" in jobs.succeeded(job).stderr
    assert "mpi/pmi2" not in job.stderr


def test_tensorflow_over_mpi_never_imports_pytorch(lab):
    source = """
        import sys, tensorflow as tf, horovod.tensorflow as hvd
        hvd.init()
        weight = tf.Variable([1.0, 2.0])
        @tf.function
        def gradient():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight**2) * (hvd.rank() + 1)
            return hvd.DistributedGradientTape(tape).gradient(loss, [weight])[0]
        assert list(gradient()) == [3, 6]
        assert "torch" not in sys.modules
    """
    job = jobs.succeeded(jobs.script(2, source, hosts=[1, 1], lab=lab))
    assert "MPICH between hosts" in job.stderr


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("cuda = None\nhip = None", [False, False, False, 0]),
        ("cuda: Optional[str] = '12.6'\nhip: Optional[str] = None", [True, False, False, 22703]),
        ("cuda = None\nhip = '6.4.1'\nxpu = None", [False, True, False, 22703]),
        ("cuda = None\nxpu: Optional[str] = '20250101'", [False, False, True, 0]),
    ],
)
def test_what_is_built_is_read_without_importing_pytorch(tmp_path, version, expected):
    for path, text in {
        "torch/__init__.py": "raise SystemExit('imported')",
        "torch/version.py": version,
        "nvidia_nccl_cu13-2.27.3.dist-info/METADATA": "Name: nvidia-nccl-cu13\nVersion: 2.27.3",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    source = """
        import sys, roundel.numpy as hvd
        sys.modules["nccl"] = None
        assert hvd.mpi_built() and "mpi4py.MPI" not in sys.modules
        print([hvd.cuda_built(), hvd.rocm_built(), hvd.ccl_built(), hvd.nccl_built()])
    """
    job = jobs.script(1, source, launcher=["env"], env={"PYTHONPATH": str(tmp_path)})
    assert jobs.succeeded(job).stdout == f"{expected}\n"
