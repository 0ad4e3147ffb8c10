"""Allocations, from the variables and files that the schedulers leave."""

import random
import shlex
import sys

import pytest

from roundel.cluster.hosts import Host
from roundel.cluster.schedulers import Allocation, allocation, expand_counts, expand_hosts


@pytest.fixture
def ranks(tmp_path):
    """The ranks by host, on a machine that has no GPU, and only the programs in `tmp_path`."""

    def ranks(**environ):
        found = allocation({"PATH": str(tmp_path), **environ}, tmp_path)
        return {host.name: host.slots for host in found.hosts}

    return ranks


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[006,011-012]", "n006 n011 n012"),
        ("a[1-2]b[3,5],c", "a1b3 a1b5 a2b3 a2b5 c"),
        ("n[9-10],n[099-100]", "n9 n10 n099 n100"),
        ("n[1-2]-ib.lab x", "n1-ib.lab n2-ib.lab x"),
        ("", ""),
    ],
)
def test_host_ranges(text, names):
    assert expand_hosts(text) == names.split()


def test_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
    assert expand_counts("12(x1024)") == [12] * 1024


@pytest.mark.parametrize(
    ("expand", "text", "reason"),
    [
        (expand_hosts, "n[1", "pair up"),
        (expand_hosts, "n[[1]]", "pair up"),
        (expand_hosts, "n[]", "must look like"),
        (expand_hosts, "n[2-1]", "rising"),
        (expand_hosts, "n[a-c]", "must look like"),
        (expand_hosts, "n[0-999999999999999999]", "limit of 100000"),
        (expand_hosts, "n" + "[0-9]" * 30, "limit of 100000"),
        (expand_counts, "2(x999999999)", "limit of 100000"),
        (expand_counts, "2(3)", "must look like"),
        (expand_counts, "", "must look like"),
    ],
)
def test_bad_lists(expand, text, reason):
    with pytest.raises(ValueError, match=reason):
        expand(text)


def test_damaged_lists_are_expanded_or_refused(mutants):
    for expand, sample in [(expand_hosts, "a[1-2]b[03,5],c"), (expand_counts, "2(x3),1,4(x2)")]:
        refused = 0
        for text in mutants(sample, "[](),x0", 500):
            try:
                assert not set("[], ") & set("".join(map(str, expand(text))))
            except ValueError as error:
                assert str(error).isprintable() and len(str(error)) < 400
                refused += 1
        assert 0 < refused < 500


def test_no_allocation():
    assert allocation({"SLURM_JOB_ID": "7", "PBS_NODEFILE": ""}) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("TASKS_PER_NODE=64(x3) JOB_CPUS_PER_NODE=64(x3)", [1, 1, 1]),
        ("TASKS_PER_NODE=2(x2),1", [2, 2, 1]),
        ("NPROCS=4 NODELIST=other", [2, 1, 1]),
        ("NTASKS=5 TASKS_PER_NODE=2(x2),1 GPUS_ON_NODE=4", [2, 2, 1]),
        ("NTASKS=7 NTASKS_PER_NODE=3 TASKS_PER_NODE=3(x3)", [3, 2, 2]),
        ("NTASKS=4", [2, 1, 1]),
        ("NTASKS_PER_NODE=3", [3, 3, 3]),
        ("TASKS_PER_NODE=64(x3) GPUS_ON_NODE=4", [4, 4, 4]),
        ("GPUS_PER_NODE=a100:2,v100:1", [3, 3, 3]),
        ("GPUS=a100:4 GPUS_ON_NODE=2", [2, 1, 1]),
        ("GPUS_PER_NODE=2 NTASKS_PER_GPU=2", [4, 4, 4]),
        ("NTASKS=3 STEP_NUM_TASKS=3 TASKS_PER_NODE=2,1 STEP_NODELIST=n[1-2]", [2, 1]),
        ("NTASKS=1 STEP_NUM_TASKS=1 TASKS_PER_NODE=1 GPUS_ON_NODE=4", [4, 4, 4]),
    ],
)
def test_slurm_without_scontrol(ranks, variables, expected):
    environ = dict(f"SLURM_{each}".split("=") for each in variables.split())
    found = ranks(SLURM_JOB_NODELIST="n[1-3]", SLURM_JOB_ID="7", **environ)
    assert found == {f"n{index}": count for index, count in enumerate(expected, 1)}


def test_slurms_older_names_are_read_too(ranks):
    assert ranks(SLURM_NODELIST="n[1-2]", SLURM_NPROCS="3") == {"n1": 2, "n2": 1}


def test_slurm_asks_scontrol_for_the_gpus_of_this_job(ranks, tmp_path):
    (tmp_path / "scontrol").write_text("""#!/bin/sh
echo 'JobId=7 ArrayJobId=7 JobName=x
   JOB_GRES=gpu:a100:9
     Nodes=n[1-2] CPU_IDs=0-1 Mem=0 GRES=nic:1(CNT:1),gpu:a100:3(IDX:0,2-3)
     Nodes=n3 CPU_IDs=0-1 Mem=0 GRES=gpu:a100:1(IDX:0),gpu:v100:1(IDX:2)
     Nodes=n4 CPU_IDs=0-1 Mem=0 GRES=

JobId=8 ArrayJobId=7 JobName=x
     Nodes=n1 CPU_IDs=2-3 Mem=0 GRES=gpu:a100:1(IDX:1)'
""")
    (tmp_path / "scontrol").chmod(0o755)
    found = ranks(SLURM_JOB_NODELIST="n[1-4]", SLURM_JOB_ID="7", SLURM_GPUS_ON_NODE="3")
    assert found == {"n1": 3, "n2": 3, "n3": 2}


def test_pbs(ranks, tmp_path):
    nodes, gpus = tmp_path / "nodes", tmp_path / "gpus"
    pbs = {"PBS_NODEFILE": str(nodes), "PBS_GPUFILE": str(gpus)}
    nodes.write_text("a.hsn\nb.hsn\n")
    assert allocation(pbs, tmp_path) == Allocation("pbs", [Host("a.hsn", 1), Host("b.hsn", 1)])
    (tmp_path / "dev").mkdir()
    for index in range(4):
        (tmp_path / f"dev/nvidia{index}").touch()
    assert ranks(**pbs) == {"a.hsn": 4, "b.hsn": 4}
    assert ranks(**pbs, CUDA_VISIBLE_DEVICES="1,3") == {"a.hsn": 2, "b.hsn": 2}
    nodes.write_text("a.hsn\nb.hsn\na.hsn\n\n")
    assert ranks(**pbs) == {"a.hsn": 2, "b.hsn": 1}
    gpus.write_text("a-gpu1\nb-gpu0\nb-gpu1\nb-gpu2\n")
    assert ranks(**pbs) == {"a.hsn": 1, "b.hsn": 3}


def test_lsf(ranks):
    assert allocation({"LSB_MCPU_HOSTS": "a 2 b 4 a 1 "}) == Allocation(
        "lsf", [Host("a", 3), Host("b", 4)]
    )
    assert ranks(LSB_MCPU_HOSTS="a 1 b 1", CUDA_VISIBLE_DEVICES="0,1") == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("environ", "reason"),
    [
        ({"SLURM_JOB_NODELIST": "n[1"}, "SLURM_JOB_NODELIST.*pair up"),
        ({"SLURM_JOB_NODELIST": "-oX"}, "not a host name"),
        ({"SLURM_JOB_NODELIST": ","}, "names no host"),
        (
            {"SLURM_JOB_NODELIST": "a", "SLURM_NTASKS": "2", "SLURM_TASKS_PER_NODE": "1,1"},
            "2 counts for 1 hosts",
        ),
        ({"PBS_NODEFILE": "/absent"}, "PBS_NODEFILE.*No such file"),
        ({"PBS_NODEFILE": "/dev/null"}, "names no host"),
        ({"LSB_MCPU_HOSTS": "a 2 b"}, "must look like"),
        ({"LSB_MCPU_HOSTS": "a x"}, "whole number"),
    ],
)
def test_an_allocation_that_makes_no_sense(ranks, environ, reason):
    with pytest.raises(ValueError, match=f"Can't read the allocation.*{reason}"):
        ranks(**environ)


def _random_list(rng):
    def bracket():
        starts = [(rng.choice([0, 7, 9, 98, 999]), rng.randint(1, 4)) for _ in range(2)]
        parts = [f"{n:0{width}}" + rng.choice(["", f"-{n + 2:0{width}}"]) for n, width in starts]
        return f"[{','.join(parts[: rng.randint(1, 2)])}]"

    def entry():
        words = rng.choices(["n", "gpu-", "x3c", "r0"], k=rng.randint(1, 4))
        return "".join(word + bracket() for word in words) if rng.random() < 0.8 else words[0] + "z"

    return ",".join(entry() for _ in range(rng.randint(1, 3)))


@pytest.mark.cluster
def test_ranges_expand_as_in_real_slurm(lab):
    lists = [_random_list(random.Random(seed)) for seed in range(100)]
    script = 'for list; do echo $(scontrol show hostnames "$list"); done'
    lines = lab.run(["sh", "-c", script, "sh", *lists]).stdout.splitlines()
    for text, line in zip(lists, lines, strict=True):
        assert expand_hosts(text) == line.split(), text


SHOW = """import os
from roundel.cluster.schedulers import allocation
print(*(f"{host.name}:{host.slots}" for host in allocation(os.environ).hosts))"""


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("salloc -w n[1-2] --gres=gpu:2", "n1:2 n2:2"),
        ("salloc -w n[1-2] --gpus=6", "n1:4 n2:2"),
        ("salloc -w n[2-3] --gpus-per-node=1", "n2:1 n3:1"),
        ("salloc -w n[1-2] --ntasks-per-node=3 --gres=gpu:2", "n1:3 n2:3"),
        ("salloc -w n1 -n2 --gpus-per-task=2", "n1:2"),
        ("salloc -w n[1-2] -n3 --exclusive", "n1:2 n2:1"),
        ("salloc -w n[3-4]", "n3:1 n4:1"),
        ("srun -w n1 --gres=gpu:3", "n1:3"),
    ],
)
def test_a_real_slurm_allocation(lab, command, expected):
    result = lab.run([*command.split(), sys.executable, "-c", SHOW])
    assert result.stdout.strip() == expected, result.stderr


@pytest.mark.cluster
def test_a_batch_job_gets_the_tasks_that_srun_would_start(lab):
    script, output = lab.folder / "count.sh", lab.folder / "count.out"
    script.write_text(f"#!/bin/sh\n{shlex.join([sys.executable, '-c', SHOW])}\nsrun hostname\n")
    request = ["-w", "n[1-2]", "-n4", "--ntasks-per-node=3"]
    lab.run(["sbatch", "--wait", "-o", output, "-e", "/dev/null", *request, script])
    ours, *started = output.read_text().splitlines()
    assert (ours, sorted(started)) == ("n1:2 n2:2", ["n1", "n1", "n2", "n2"])
