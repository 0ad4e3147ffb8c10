"""A GPU in host memory, with its drivers and NCCL, on which XLA for the CPU runs a GPU's handler.

Import it before the framework looks for devices, so that it takes the place of a real driver.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from roundel.core import xla

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
TARGET = "roundel_on_stand_in"
LIBRARIES = {"libcuda.so.1": "cuda.cpp", "libamdhip64.so.7": "hip.cpp", "libnccl.so.2": "nccl.cpp"}
# TensorFlow's wheel has the vendors' headers.
INCLUDES = "cuda_cudart", "cuda_nvcc", "cuda_nccl", "triton/third_party/amd/backend"


def _build(folder):
    external = Path(importlib.util.find_spec("tensorflow").origin).parent / "include/external"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
    compiler += [f"-isystem{external / each}/include" for each in INCLUDES]
    compiler += [f"-I{ROOT / 'csrc'}", "-D__HIP_PLATFORM_AMD__"]
    driver = []
    for name, source in LIBRARIES.items():
        output = [f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run([*compiler, HERE / source, *driver, *output], check=True, timeout=200)
        driver = [folder / "libcuda.so.1"]


def _load():
    sources = [*sorted(HERE.glob("*.*")), ROOT / "csrc/bridges/xla_ffi.h"]
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    folder = ROOT / "build/stand_in_gpu" / version[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libnccl.so.2").exists():
            _build(folder)
    return [ctypes.CDLL(str(folder / name)) for name in LIBRARIES][-1]


library = _load()
handler = library.stand_in_xla_handler
_folder = tempfile.TemporaryDirectory()
os.environ["STAND_IN_FOLDER"] = _folder.name


def variable(name):
    return ctypes.c_int.in_dll(library, f"stand_in_{name}")


@contextlib.contextmanager
def setting(**values):
    before = {name: variable(name).value for name in values}
    for name, value in values.items():
        variable(name).value = value
    try:
        yield
    finally:
        for name, value in before.items():
            variable(name).value = value


def _forward_to(platform):
    address = ctypes.cast(xla.HANDLERS[platform], ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "stand_in_handler").value = address


_forward_to("CUDA")


@contextlib.contextmanager
def in_use(platform="CUDA"):
    """What is compiled meanwhile runs on the stand-in, once `handler` is registered as TARGET."""
    _forward_to(platform)
    with mock.patch.object(xla, "TARGET", TARGET):
        yield
