"""Jobs on "hosts" that are all this machine, through scripts in place of ssh, srun and mpiexec."""

import json
import os

import pytest

from roundel.launch import run
from roundel.launch.link import Link

SSH = """
while true; do case $1 in -p | -i) shift 2 ;; -*) shift ;; *) break ;; esac; done
shift
exec sh -c "$*"
"""
# srun or mpiexec. It knows few flags, tells neither its version nor its plugins, and serves no MPI.
COPIES = """
while true; do
    case $1 in
    --ntasks=*) n=${1#*=}; shift ;;
    -n) n=$2; shift 2 ;;
    -ppn) shift 2 ;;
    -*) shift ;;
    *) break ;;
    esac
done
for rank in $(seq 0 $((${n:-0} - 1))); do SLURM_PROCID=$rank PALS_RANKID=$rank "$@" & done
wait
"""
REPORT = """
    import json, numpy, roundel.numpy as hvd
    hvd.init()
    assert hvd.allreduce(numpy.ones(1), op=hvd.Sum) == 3
    place = dict(LOCAL_RANK=hvd.local_rank(), LOCAL_SIZE=hvd.local_size())
    place |= dict(CROSS_RANK=hvd.cross_rank(), CROSS_SIZE=hvd.cross_size())
    assert place == {name: int(os.environ[f"HOROVOD_{name}"]) for name in place}
    print(json.dumps([os.environ["HOROVOD_HOSTNAME"], hvd.local_rank()]))
"""


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    """Gives a function that puts a script on the PATH."""

    def add(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOROVOD_GLOO_IFACE", "lo")
    add("ssh", SSH)
    return add


def reports(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line.partition(":")[2]) for line in sorted(result.stdout.splitlines())]


@pytest.mark.parametrize("flag", ["--mpi", pytest.param("--gloo", marks=pytest.mark.slow)])
def test_listed_hosts_stay_apart_on_one_machine(launcher, tmp_path, flag):
    awkward = tmp_path / "it's $(here)"
    awkward.mkdir()
    (awkward / "key").touch()
    flags = [flag, "-p", "22", "-i", awkward / "key", "-H", "127.0.0.2:2,127.0.0.3:1"]
    result = launcher.run(*flags, python=REPORT, env=os.environ | {"TMPDIR": str(awkward)})
    assert reports(result) == [["127.0.0.2", 0], ["127.0.0.2", 1], ["127.0.0.3", 0]]


@pytest.mark.slow
@pytest.mark.parametrize("program", ["srun", "mpiexec"])
def test_an_allocation_is_started_by_a_program_that_says_nothing_of_itself(
    launcher, stand_ins, tmp_path, program
):
    stand_ins(program, COPIES)
    (tmp_path / "nodes").write_text("a\na\nb\n")
    allocation = {"SLURM_JOB_NODELIST": "a,b", "SLURM_TASKS_PER_NODE": "2,1"}
    if program == "mpiexec":
        allocation = {"PBS_NODEFILE": str(tmp_path / "nodes")}
    result = launcher.run(python=REPORT, env=os.environ | allocation)
    assert [local_rank for _, local_rank in reports(result)] == [0, 1, 2]


def test_the_jobs_secret_is_not_sent_to_agents_as_it_is(monkeypatch):
    sent, send = [], Link.send
    monkeypatch.setattr(
        Link, "send", lambda self, *frame: sent.append(repr(frame)) or send(self, *frame)
    )
    (secret,) = run(os.getenv, ("ROUNDEL_SECRET_KEY",), use_mpi=True)
    assert "ROUNDEL_SECRET_KEY" in "".join(sent)
    assert secret not in "".join(sent)
