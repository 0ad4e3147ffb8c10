"""`roundel.device()`, on machines that are made of files, and under real launchers."""

import os
import subprocess
import sys

import jobs
import pytest

import roundel
from roundel.cluster import devices
from roundel.cluster.devices import Device, device_index, visible_devices


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def nvidia(root, count=4, driver="550.54.15"):
    """The minor numbers run against the order on the bus, as they may."""
    write(root / "dev/nvidiactl")
    write(root / "dev/nvidia-uvm")
    write(root / "proc/driver/nvidia/version", f"NVRM version: x86_64 Kernel Module  {driver}  Tue")
    for gpu in range(count):
        minor = count - 1 - gpu
        write(root / f"dev/nvidia{minor}")
        write(
            root / f"proc/driver/nvidia/gpus/0000:{gpu}7:00.0/information",
            f"Model: \t\t A100\nGPU UUID: \t GPU-ab{gpu}f-11\nDevice Minor: \t {minor}\n",
        )


def amd(root, count=8):
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    for cpu in range(4):
        write(nodes / f"{cpu}/properties", "cpu_cores_count 32\nsimd_count 0\ndrm_render_minor 0\n")
    for gpu in range(count):
        write(root / f"dev/dri/renderD{128 + gpu}")
        write(
            nodes / f"{4 + gpu}/properties",
            f"simd_count 440\nlocation_id {0xC1 + gpu << 8}\ndomain 0\n"
            f"drm_render_minor {128 + gpu}\nunique_id {0xABC0 + gpu}\n",
        )


def intel(root, address, minor, tiles=2, driver="i915"):
    folder = root / "sys/devices" / address
    write(folder / "vendor", "0x8086\n")
    for tile in range(tiles):
        write(folder / (f"tile{tile}/id" if driver == "xe" else f"drm/card1/gt/gt{tile}/id"))
    write(root / f"dev/dri/renderD{minor}")
    (root / f"sys/class/drm/renderD{minor}").mkdir(parents=True)
    (root / f"sys/class/drm/renderD{minor}/device").symlink_to(folder)


def aurora(root, driver="i915"):
    for card in range(6):
        intel(root, f"000{card}:18:00.0", 128 + card, driver=driver)


def seen(root, **environ):
    return visible_devices(environ, root)


@pytest.mark.parametrize(
    ("mask", "buses"),
    [
        (None, "07 17 27 37"),
        ("2", "27"),
        ("3, 1", "37 17"),
        ("0,2,-1,1", "07 27"),
        ("0,4,1", "07"),
        ("GPU-ab2f-11,GPU-ab1", "27 17"),
        ("GPU-ab", ""),
        ("", ""),
        ("NoDevFiles", ""),
    ],
)
def test_nvidia(tmp_path, mask, buses):
    nvidia(tmp_path)
    environ = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    found = seen(tmp_path, ROCR_VISIBLE_DEVICES="0", ZE_AFFINITY_MASK="0", **environ)
    assert [each.pci_address[5:7] for each in found] == buses.split()


def test_only_newer_drivers_show_several_mig_devices(tmp_path):
    for driver, uuids in [("550.54.15", ["MIG-a"]), ("570.124.06", ["MIG-a", "MIG-b"])]:
        nvidia(tmp_path, 1, driver)
        assert [each.uuid for each in seen(tmp_path, CUDA_VISIBLE_DEVICES="MIG-a,MIG-b")] == uuids


def test_containers_and_control_groups_hide_devices(tmp_path, monkeypatch):
    nvidia(tmp_path)
    write(tmp_path / "dev/nvidia7")
    (tmp_path / "dev/nvidia3").unlink()
    monkeypatch.setattr(devices.os, "access", lambda path, _: path.name != "nvidia0")
    assert [each.uuid for each in seen(tmp_path)] == ["GPU-ab1f-11", "GPU-ab2f-11"]
    assert [each.uuid for each in seen(tmp_path, CUDA_VISIBLE_DEVICES="1,2")] == ["GPU-ab2f-11"]


@pytest.mark.parametrize(
    ("environ", "buses"),
    [
        ({}, "c1 c2 c3 c4 c5 c6 c7 c8"),
        ({"ROCR_VISIBLE_DEVICES": "4"}, "c5"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000abc7,0"}, "c8 c1"),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,0"}, "c7 c5"),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "2,3"}, "c2"),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, "c3 c4"),
    ],
)
def test_amd(tmp_path, environ, buses):
    amd(tmp_path)
    found = [each.pci_address for each in seen(tmp_path, **environ)]
    assert found == [f"0000:{bus}:00.0" for bus in buses.split()]


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_intel(tmp_path, driver):
    aurora(tmp_path, driver)

    def tiles(hierarchy, mask):
        found = seen(tmp_path, ZE_FLAT_DEVICE_HIERARCHY=hierarchy, ZE_AFFINITY_MASK=mask)
        return [(int(each.pci_address[:4]), each.tile) for each in found]

    assert len(seen(tmp_path, CUDA_VISIBLE_DEVICES="0")) == len(tiles("FLAT", "")) == 12
    assert tiles("COMPOSITE", "") == [(card, None) for card in range(6)]
    assert tiles("FLAT", "7,12") == tiles("COMPOSITE", "3.1,6") == [(3, 1)]
    assert tiles("COMPOSITE", "0.0,0.1,2,5.0") == [(0, None), (2, None), (5, 0)]


def test_a_gpu_in_the_processor_counts_only_when_alone(tmp_path):
    intel(tmp_path, "0000:00:02.0", 128)
    assert seen(tmp_path) == [Device("intel", "0000:00:02.0", tile=0)]
    intel(tmp_path, "0000:03:00.0", 129, tiles=1)
    assert seen(tmp_path) == [Device("intel", "0000:03:00.0", tile=0)]
    nvidia(tmp_path, 2)
    assert [each.vendor for each in seen(tmp_path)] == ["nvidia", "nvidia"]


def test_ranks_take_devices_in_turn(tmp_path):
    def indices(**environ):
        return [device_index(rank, 6, environ, tmp_path) for rank in range(6)]

    assert indices() == indices(CUDA_VISIBLE_DEVICES="-1") == [0] * 6
    assert indices(ZE_AFFINITY_MASK="0.0,0.1,1.0") == [0, 1, 0, 1, 0, 1]
    nvidia(tmp_path)
    assert indices() == [0, 1, 2, 3, 0, 1]
    assert indices(CUDA_VISIBLE_DEVICES="3") == [0] * 6


def test_a_slurm_tasks_own_gpus_are_shared_only_by_ranks_that_it_starts(tmp_path):
    nvidia(tmp_path)
    task = {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "a100:2", "SLURM_LOCALID": "1"}
    task |= {"SLURM_STEP_TASKS_PER_NODE": "1,2", "SLURM_NODEID": "1"}
    assert device_index(1, 2, task, tmp_path) == 0
    assert [device_index(rank, 4, task, tmp_path) for rank in range(4)] == [0, 1, 0, 1]
    assert device_index(1, 2, {**task, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, tmp_path) == 1


@pytest.mark.parametrize(("machine", "most"), [(nvidia, 4), (amd, 8), (aurora, 12)])
def test_damaged_masks_never_add_devices(tmp_path, mutants, machine, most):
    machine(tmp_path)
    names = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"]
    everything, counts = set(seen(tmp_path)), set()
    for mask in mutants("0,1,3,GPU-ab2", [*",.012", "GPU-"], 60):
        found = seen(tmp_path, **dict.fromkeys(names, mask))
        assert len(set(found)) == len(found) <= most and set(found) <= everything, mask
        counts.add(len(found))
    assert len(counts) > 2


@pytest.fixture
def device_under(monkeypatch):
    def device_under(variables):
        monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
        monkeypatch.setattr(devices, "visible_devices", lambda *_: [Device(None)] * 4)
        return roundel.device()

    return device_under


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ("", 0),
        ("RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4", 2),
        ("OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=3", 3),
        ("PALS_RANKID=17 PALS_LOCAL_RANKID=5", 1),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", 1),
        ("ROUNDEL_RENDEZVOUS=x ROUNDEL_LOCAL_RANK=2 PALS_RANKID=0 PALS_LOCAL_RANKID=0", 2),
    ],
)
def test_before_init_the_launcher_tells(device_under, variables, index):
    assert device_under(variables) == index


def test_before_init_it_does_not_guess(device_under):
    with pytest.raises(ValueError, match=r"Call init\(\) first"):
        device_under("PMI_RANK=3 PMI_SIZE=8")


def test_importing_roundel_loads_next_to_nothing():
    code = "import sys, roundel; print(*(m for m in sys.modules if 'numpy' in m or 'roundel' in m))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not [name for name in loaded if name.startswith(("numpy", "roundel._native"))]
    assert "roundel" in loaded


@pytest.fixture
def pretend_gpus():
    """Keeps a real GPU of this machine from overruling the variables."""
    return """
import pathlib, roundel.cluster.devices as d
real = d.visible_devices
d.visible_devices = lambda environ, root=None: real(environ, pathlib.Path("/nonexistent"))
"""


def test_a_smaller_world_keeps_its_devices(pretend_gpus):
    code = """
import os, roundel, roundel.numpy as hvd
rank = int(os.environ["HOROVOD_RANK"])
assert roundel.device() == rank
if rank:
    hvd.init([1, 2])
    assert (hvd.local_rank(), roundel.device()) == (rank - 1, rank)
"""
    jobs.succeeded(jobs.script(3, pretend_gpus + code, env={"CUDA_VISIBLE_DEVICES": "4,5,6"}))


SHOW_GPU = """
import os, roundel
gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
print(os.environ["SLURMD_NODENAME"] + ":" + gpus[roundel.device()])
"""


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("-w n[1-2] --ntasks-per-node=3 --gres=gpu:2", "n1:0 n1:0 n1:1 n2:0 n2:0 n2:1"),
        ("-w n1 -n3 --gpus-per-task=1", "n1:0 n1:1 n1:2"),
        ("-w n1 -n2 --gpus-per-task=2", "n1:0 n1:2"),
        ("-w n1 -n2 --gres=gpu:4 --gpu-bind=per_task:2", "n1:0 n1:2"),
        ("-w n4 -n2", "n4:0 n4:0"),
    ],
)
def test_each_task_of_real_slurm_finds_its_gpu(lab, pretend_gpus, request_, expected):
    result = lab.run(["srun", *request_.split(), sys.executable, "-c", pretend_gpus + SHOW_GPU])
    assert sorted(result.stdout.split()) == expected.split(), result.stderr


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("-w n[1-2] --gpus=6", "n1:0 n1:1 n1:2 n1:3 n2:0 n2:1"),
        ("-w n[2-3] -n4 --gpus-per-task=1", "n2:0 n2:1 n3:0 n3:1"),
    ],
)
def test_without_flags_each_allocated_gpu_gets_a_rank(lab, pretend_gpus, request_, expected):
    launcher = [sys.executable, "-m", "roundel", "run", "--no-prefix", sys.executable]
    result = lab.run(["salloc", *request_.split(), *launcher, "-c", pretend_gpus + SHOW_GPU])
    assert sorted(result.stdout.split()) == expected.split(), result.stderr
