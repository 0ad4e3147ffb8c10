"""Where ranks go, and what starts them, decided without starting any."""

import os
import sys
from dataclasses import replace

import pytest

from roundel.cluster.hosts import Host
from roundel.core import mpi
from roundel.core.settings import Settings
from roundel.core.transports import torch_group
from roundel.launch import mpiexec
from roundel.launch.environment import forwarded, rank_variables
from roundel.launch.job import Job, LaunchError
from roundel.launch.route import Wishes, is_spare_task, route
from roundel.launch.srun import Srun
from roundel.launch.starter import Site

SLURM = {"SLURM_JOB_NODELIST": "a[1-2]", "SLURM_NTASKS": "4", "SLURM_TASKS_PER_NODE": "2(x2)"}
TWO_HOSTS = "192.0.2.1:2,192.0.2.2:1"


@pytest.fixture
def programs(tmp_path):
    """Makes programs that only print, and gives a PATH with nothing else on it."""

    def make(**texts):
        for name, text in texts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
            (tmp_path / name).chmod(0o755)
        return {"PATH": str(tmp_path)}

    return make


@pytest.fixture(autouse=True)
def no_name_server(monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: [])


def routed(environ=(), command=("true",), **wishes):
    return route(Job(command, {"PATH": os.environ["PATH"], **dict(environ)}), Wishes(**wishes))


@pytest.mark.parametrize(
    ("source", "transport"),
    [
        ("from mpi4py import MPI", "mpi"),
        ("\ufeffdef f():\n    import os, mpi4py.MPI", "mpi"),
        ("# import mpi4py\ntext = 'import mpi4py'\nimport mpi4py_fft", "gloo"),
        ("import mpi4py (", "gloo"),
    ],
)
def test_a_script_that_imports_mpi4py_gets_mpiexec(tmp_path, source, transport):
    (tmp_path / "train.py").write_text(source)
    command = ["python", "-u", str(tmp_path / "train.py")]
    job = routed(command=command, size=2)
    assert (job.transport, job.program is None) == (transport, transport == "gloo")
    assert routed(command=command, size=2, transport="gloo").program is None


def test_without_mpi_such_a_script_still_runs_but_the_flag_fails(monkeypatch):
    monkeypatch.setattr(mpi, "missing", lambda: "Run `pip install mpi4py`")
    assert routed(command=["python", "-c", "import mpi4py"], size=2).program is None
    assert routed(hosts=TWO_HOSTS).transport == "gloo"
    with pytest.raises(LaunchError, match="pip install mpi4py"):
        routed(size=2, transport="mpi")


def test_a_flag_beats_the_variable_and_a_rank_inherits_no_choice():
    asks = {"HOROVOD_CPU_OPERATIONS": "MPI"}
    assert routed(asks, size=2).transport == "mpi"
    assert routed(asks, hosts=TWO_HOSTS, transport="gloo").program is None
    nested = routed(asks | SLURM | {"ROUNDEL_RENDEZVOUS": "outer"}, size=2)
    assert (nested.hosts, nested.program) == ([Host("localhost", 2)], None)


@pytest.mark.parametrize(
    ("offered", "more", "plugin"),
    [
        ("none pmi2 pmix", {}, "pmi2"),
        ("none", {"SLURM_MPI_TYPE": "site"}, "site"),
        ("pmix", {}, ""),
    ],
)
def test_srun_gets_the_librarys_plugin_or_mpiexec_takes_over(programs, offered, more, plugin):
    program = routed(SLURM | more | programs(srun=offered)).program
    if plugin:
        assert program == Srun(plugin, overcommits=False)
    else:
        assert (program.path, program.logs_in) == (f"{sys.prefix}/bin/mpiexec", False)


def test_hosts_outside_the_allocation_are_reached_by_ssh(programs):
    job = routed(SLURM | programs(srun="pmi2"), hosts="a1:1,b:1", transport="gloo")
    assert (job.hosts, job.program) == ([Host("a1", 1), Host("b", 1)], None)


def test_in_an_allocation_mpiexec_logs_in_if_it_must_or_is_told_how(programs):
    assert routed(SLURM | programs()).program.logs_in
    job = Job(["true"], SLURM | programs(srun="pmix"), ssh_port=2222)
    assert route(job, Wishes()).program.logs_in


def test_another_librarys_mpiexec_is_passed_over(programs):
    environ = programs(mpiexec="mpiexec (Open MPI) 5.0.3")
    assert routed(environ, hosts=TWO_HOSTS).program.kind == mpiexec.HYDRA
    assert mpiexec.find(environ, for_mpi=False, in_pbs=True).kind == mpiexec.OPEN_MPI


def ranks_transport(job):
    site = Site("a", [0], [], 1, is_here=False)
    return Settings.read(next(rank_variables([site], job.transport, job.ranks_choose))).transport


def test_with_no_transport_a_command_still_runs_and_init_is_left_to_complain(monkeypatch):
    assert ranks_transport(routed(hosts=TWO_HOSTS)) == "mpi"
    monkeypatch.setattr(mpi, "missing", lambda: "Run `pip install mpi4py`")
    monkeypatch.setattr(torch_group, "missing", lambda: "Run `pip install torch`")
    job = routed(hosts=TWO_HOSTS)
    assert (job.program, ranks_transport(job)) == (None, None)
    with pytest.raises(LaunchError, match="pip install torch"):
        routed(hosts=TWO_HOSTS, transport="gloo")


def test_where_mpi_cannot_be_started_gloo_serves_unless_mpi_is_needed(programs, monkeypatch):
    job = routed(SLURM | programs(srun="usage: ..."))
    assert (job.transport, job.program) == ("gloo", Srun("none", overcommits=False))
    monkeypatch.setattr(mpiexec, "find", lambda *_, **__: None)
    job = routed(hosts=TWO_HOSTS)
    assert (job.transport, job.program) == ("gloo", None)
    for need in ({"transport": "mpi"}, {"command": ["python", "-c", "import mpi4py"]}):
        with pytest.raises(LaunchError, match="No mpiexec fits"):
            routed(hosts=TWO_HOSTS, **need)


@pytest.mark.parametrize(
    ("hosts", "flags", "lines"),
    [
        (None, "-ppn 2 -n 3", "a b"),
        ("b:1,a:1", "--hostfile FILE -ppn 1 -n 2", "b a"),
        ("a:1,b:2", "--hostfile FILE -n 3", "a b b"),
    ],
)
def test_a_sites_own_mpiexec_gets_few_flags(programs, tmp_path, hosts, flags, lines):
    (tmp_path / "nodes").write_text("a\na\nb\n")
    environ = programs(mpiexec="no such flag") | {"PBS_NODEFILE": str(tmp_path / "nodes")}
    job = routed(environ, hosts=hosts)
    words = " ".join(job.program.prepare(job, tmp_path, {}))
    assert words == f"{tmp_path}/mpiexec {flags}".replace("FILE", f"{tmp_path}/hosts")
    assert (tmp_path / "hosts").read_text().split() == lines.split()
    assert ranks_transport(job) is None
    assert ranks_transport(routed(environ, hosts=hosts, transport="mpi")) == "mpi"


def test_pals_refuses_a_layout_that_it_would_change(tmp_path):
    job = Job(["true"], {}, hosts=[Host("a", 1), Host("b", 2)])
    pals = mpiexec.Mpiexec("mpiexec", mpiexec.PALS)
    with pytest.raises(LaunchError, match="same number of ranks"):
        pals.prepare(job, tmp_path, {})
    assert "--ppn" in pals.prepare(replace(job, hosts=job.hosts[::-1]), tmp_path, {})


def test_binding_args_replace_both_bindings(tmp_path):
    job = routed(hosts=TWO_HOSTS, binding_args="-bind-to socket")
    assert not job.bind
    words = replace(job.program, kind=mpiexec.OPEN_MPI).prepare(job, tmp_path, {})
    assert "none" not in words
    assert words[-4:] == ["--bind-to", "socket", "-n", "3"]


@pytest.mark.parametrize(
    ("step", "task", "hosts", "is_spare"),
    [
        ("0", "1", None, True),
        ("0", "0", None, False),
        ("0", "1", "localhost:2", False),
        ("4294967290", "1", None, False),
    ],
)
def test_one_task_of_a_step_starts_the_job(step, task, hosts, is_spare):
    environ = {"SLURM_STEP_ID": step, "SLURM_PROCID": task, "SLURM_STEP_NUM_TASKS": "2"}
    assert is_spare_task(Wishes(hosts=hosts), environ) == is_spare


def test_settings_of_mpi_and_slurm_travel_but_a_tasks_place_does_not():
    kept = ["PMIX_MCA_psec", "PALS_PING_PERIOD", "SLURM_JOB_ID", "OMPI_MCA_pml", "HOSTS", "PATH"]
    own = ["PMI_FD", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID", "SLURM_STEP_ID", "HOSTNAME"]
    assert list(forwarded(dict.fromkeys(own + kept, "1"))) == kept


def test_cross_ranks_count_only_the_hosts_that_have_the_local_rank():
    layout = {"a": [0], "b": [1, 2], "c": [3, 4]}
    sites = [Site(name, ranks, [], 1, is_here=False) for name, ranks in layout.items()]
    places = [
        (int(each["HOROVOD_CROSS_RANK"]), int(each["HOROVOD_CROSS_SIZE"]))
        for each in rank_variables(sites, "gloo")
    ]
    assert places == [(0, 3), (1, 3), (0, 2), (2, 3), (1, 2)]
