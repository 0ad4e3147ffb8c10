"""The lab has the properties that other tests lean on. Nothing here uses Roundel."""

import subprocess
import sys
import time
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.cluster

MEBIBYTE = 1 << 20
SUM = f"""
import os, numpy
from mpi4py import MPI
ones = numpy.ones({MEBIBYTE}, "u1")
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, ones)
os.write(1, f"{{os.uname().nodename}} {{ones[-1]}} {{MPI.get_vendor()[0]}}\\n".encode())
"""


def lines(lab, argv, **options):
    return sorted(jobs.succeeded(lab.run(argv, **options)).stdout.splitlines())


def test_the_hosts_are_apart_and_have_no_route_out(lab):
    assert lines(lab, ["touch", "/dev/shm/mark"], on="n7") == []
    assert lines(lab, ["ssh", "n8", "hostname; ls /dev/shm"]) == ["n8"]
    for host in "head", "n8":
        routes = lines(lab, ["ip", "route"], on=host)
        assert [route.split()[:3] for route in routes] == [
            ["10.77.0.0/24", "dev", "eth0"],
            ["172.17.0.0/16", "dev", "docker0"],
        ]


def test_a_login_shows_its_port_and_identity(lab):
    show = [lab.alias, "echo $HOSTNAME $LAB_IDENTITY ${SSH_CONNECTION##* }"]
    assert lines(lab, ["ssh", *show]) == ["n1 first 22"]
    other = ["-p", lab.second_port, "-i", lab.second_identity]
    assert lines(lab, ["ssh", *other, *show]) == ["n1 second 2222"]


def test_slurm_hands_out_gpus(lab):
    show = ["sh", "-c", "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"]
    assert lines(lab, ["srun", "-N3", "--gres=gpu:2", *show]) == ["n1 0,1", "n2 0,1", "n3 0,1"]


@pytest.mark.parametrize(
    ("mpi", "launcher", "vendor"),
    [
        ("mpich", "mpiexec -hosts n1,n2 -n 2", "MPICH"),
        ("mpich", "srun --mpi=pmi2 -w n1,n2", "MPICH"),
        ("openmpi", "mpiexec -H n1,n2 -n 2", "Open MPI"),
        ("openmpi", "srun --mpi=pmix -w n1,n2", "Open MPI"),
        ("pbs", "qsub -l select=2 -- mpiexec -n 2", "MPICH"),
    ],
)
def test_mpi_uses_the_network(lab, mpi, launcher, vendor):
    before = lab.sent_bytes("n1")
    env = lab.pbs if mpi == "pbs" else lab.mpi(mpi)
    output = lines(lab, [*launcher.split(), sys.executable, "-c", SUM], env=env)
    assert output == [f"n1 2 {vendor}", f"n2 2 {vendor}"]
    assert lab.sent_bytes("n1") - before >= MEBIBYTE


def test_a_pbs_script_gets_its_nodes_and_its_ranks_get_no_size(lab, tmp_path):
    (tmp_path / "job.sh").write_text(
        "#PBS -l select=1:mpiprocs=2+1\n"
        "echo job $HOSTNAME $PBS_O_WORKDIR $(cat $PBS_NODEFILE)\n"
        "mpiexec -n 4 --pmi none bash -c 'echo $PALS_RANKID $HOSTNAME $PALS_NODEID "
        "$PALS_LOCAL_RANKID/$PALS_LOCAL_SIZE ${!PMI*} ${!HYD*} ${!MPI*}'\n"
    )
    assert lines(lab, ["qsub", "job.sh"], env=lab.pbs, cwd=tmp_path) == [
        "0 n1 0 0/3",
        "1 n1 0 1/3",
        "2 n2 1 0/1",
        "3 n1 0 2/3",
        f"job n1 {tmp_path} n1 n1 n2",
    ]


def test_a_failed_pals_rank_ends_the_others(lab):
    rank = ["sh", "-c", "[ $PALS_RANKID = 1 ] && exit 7; exec sleep 1000"]
    job = lab.run(["mpiexec", "--hosts", "n1,n2", "-n", 2, *rank], env=lab.pbs)
    assert (job.returncode, job.stderr.splitlines()[0]) == (7, "n2: rank 1 exited with code 7")
    assert lab.processes() == []


@pytest.mark.parametrize("flags", ["-bind-to none", "-genv A b", "-H n1", "--map-by node"])
def test_pals_refuses_the_flags_of_other_launchers(lab, flags):
    assert lab.run(["mpiexec", *flags.split(), "true"], env=lab.pbs).returncode == 2


def test_a_link_can_be_shaped_and_cut(lab):
    qdisc = ["tc", "qdisc", "show", "dev", "eth0"]
    with lab.shaped("100mbit"):
        assert "rate 100Mbit" in lines(lab, qdisc, on="n2")[0]
    assert "rate" not in lines(lab, qdisc, on="n2")[0]
    with lab.cut("n2"):
        assert lab.run(["ssh", "-o", "ConnectTimeout=1", "n2", "true"]).returncode == 255
    assert lines(lab, ["ssh", "n2", "hostname"]) == ["n2"]


def test_a_process_is_listed_and_gets_its_signals(lab):
    waits = ["sh", "-c", "trap 'exit 9' TERM; echo; read _"]
    with lab.popen(waits, on="n3", stdin=subprocess.PIPE) as shell:
        shell.stdout.readline()
        listed = lab.processes(patience_s=0)
        assert ("n3", shell.pid) in [(process.host, process.pid) for process in listed]
        shell.terminate()
        assert shell.wait() == 9
    assert lab.processes() == []


def test_a_lab_goes_when_its_owner_is_killed():
    show = "echo $HOME; cat $HOME/../pids/* | xargs; exec sleep 1000"
    command = [sys.executable, jobs.SUPPORT / "lab.py", "sh", "-c", show]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as owner:
        home, pids = Path(owner.stdout.readline().strip()), owner.stdout.readline().split()
        traces = [home.parent, *(Path("/proc", pid) for pid in pids)]
        existed = sum(trace.exists() for trace in traces)
        owner.kill()
    assert existed == 10
    deadline = time.monotonic() + 60
    while any(trace.exists() for trace in traces):
        assert time.monotonic() < deadline
        time.sleep(0.05)
