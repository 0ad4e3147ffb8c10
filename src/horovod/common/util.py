"""Helpers of Horovod's that other code imports. Roundel itself has no use for them."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping

from roundel.core.basics import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    mpi_built,
    nccl_built,
    rocm_built,
)
from roundel.core.packages import find_package

__all__ = [
    "_cache",
    "ccl_built",
    "ddl_built",
    "env",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
]

_cache = functools.cache


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Sets environment variables for the length of a `with` block. None leaves one as it is."""
    changes = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ.get(name) for name in changes}
    try:
        os.environ.update(changes)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` has a binding here, and its framework is installed."""
    has_binding = ext_base_name in ("tensorflow", "torch")
    return has_binding and find_package(ext_base_name) is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether the binding can exchange tensors without taking them off the GPU."""
    return extension_available(ext_base_name) and (cuda_built() or rocm_built())


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Whether `ver` is `target` or later. A pre-release comes before its release."""
    return _sort_key(ver) >= _sort_key(target)


def _sort_key(version: str) -> tuple[list[int], bool]:
    match = isinstance(version, str) and re.match(r"(\d+(?:\.\d+)*)([-.]?(a|b|rc|dev))?", version)
    if not match:
        raise ValueError(f'Expected a version such as "2.15.0", not {version!r}.')
    numbers = [int(number) for number in match[1].split(".")]
    return numbers + [0] * (3 - len(numbers)), match[2] is None
