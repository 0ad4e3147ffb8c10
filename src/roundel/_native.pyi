import enum
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Tensor = TypeVar("_Tensor")

DTYPES: dict[str, int]
NOT_INITIALIZED: str

class Kind(enum.Enum):
    ALLREDUCE = 0
    ALLGATHER = 1
    BROADCAST = 2
    ALLTOALL = 3
    REDUCESCATTER = 4
    SPARSE_GATHER = 5
    BARRIER = 6
    JOIN = 7
    COMPARE_WEIGHTS = 8
    ADD_PROCESS_SET = 9
    REMOVE_PROCESS_SET = 10
    SHARE = 11
    OPEN_GROUP = 12
    LEAVE_GROUP = 13

# Who moves an operation's bytes. csrc/engine/operation.h explains each.
class Route(enum.Enum):
    HOST = 0
    TORCH = 1
    STREAM = 2

# The `failure` attribute of each exception that the engine raises.
class Failure(enum.Enum):
    BAD_ARGUMENT = 1
    PRECONDITION = 2
    UNSUPPORTED_OP = 3
    JOB_ENDED = 4

# What has ended a job. csrc/engine/fault.h explains the fields.
class Cause(enum.Enum):
    DEATH = 0
    SILENCE = 1
    ERROR = 2
    STALL = 3

class Fault:
    cause: Cause
    rank: int
    reason: str

class Memory:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Operation:
    def done(self) -> bool: ...
    def wait(self) -> None: ...
    def allocated(self) -> list[tuple[Memory, list[int]]]: ...
    @property
    def received_splits(self) -> list[int]: ...
    @property
    def value(self) -> int: ...
    @property
    def shared(self) -> list[tuple[list[int], bytes]]: ...

# A collective among one rank of each host. csrc/hosts/mailbox.h explains the fields.
class Parcel:
    kind: Kind
    ranks: list[int]
    root: int
    dtype: str
    data: NDArray[np.uint8]
    counts: list[int]
    received: NDArray[np.uint8]
    received_counts: list[int]
    def finish(self) -> None: ...

# Operations on tensors that stay on their devices. csrc/hosts/mailbox.h explains the fields.
class DeviceBatch:
    route: Route
    kind: Kind
    ranks: list[int]
    op: int
    prescale: float
    postscale: float
    root: int
    tokens: list[int]
    inputs: list[tuple[str, list[int], int]]  # The dtype, the shape and the address.
    outputs: list[tuple[str, list[int], int]]
    rows: list[list[int]]
    def finish(self) -> None: ...

def tree_parent(host: int) -> int | None: ...
def tree_children(host: int, host_count: int) -> list[int]: ...
def start_pulse(fd: int, message: bytes, interval_s: float, /) -> None: ...

class Tensors:
    def __init__(self, types: tuple[type, ...], /) -> None: ...

class Engine:
    def __init__(
        self,
        *,
        rank: int,
        hosts: Sequence[str],
        host_of: Sequence[int],
        cores: int,
        segment_fd: int,
        parent_fd: int | None,
        child_fds: Sequence[int],
        fusion_bytes: int,
        silence_s: float,
        start_timeout_s: float,
        hold_s: float,
        stall_warning_s: float,
        stall_shutdown_s: float,
        warns: bool,
        log_hides_time: bool,
        check: bool,
    ) -> None: ...
    def submit(
        self,
        kind: Kind,
        name: str,
        process_set: int,
        inputs: Sequence[tuple[Any, ...]],
        outputs: Sequence[tuple[Any, ...]],
        op: int,
        root: int,
        prescale: float,
        postscale: float,
        numbers: Sequence[int] | None,
        on_device: bool,
        route: Route,
        token: int,
        sends_weights: bool,
        labels: Sequence[str],
        origin: str,
        wait: bool,
        /,
    ) -> Operation: ...
    def awaited_ranks(self, process_set: int, /) -> list[int]: ...
    def submit_one(
        self,
        kind: Kind,
        name: str,
        process_set: int,
        input: tuple[Any, ...],
        output: tuple[Any, ...],
        op: int,
        root: int,
        wait: bool,
        /,
    ) -> Operation: ...
    def run_tensor(
        self,
        tensors: Tensors,
        kind: Kind,
        name: str | None,
        process_set: int,
        input: _Tensor,
        output: _Tensor | None,
        op: int,
        root: int,
        /,
    ) -> _Tensor | None: ...
    def start_tensor(
        self,
        tensors: Tensors,
        kind: Kind,
        name: str | None,
        process_set: int,
        tensor: object,
        op: int,
        /,
    ) -> Operation | None: ...
    def allocate_shared(self, segment_fd: int, count: int, /) -> Memory | None: ...
    def count_step(self, watch: str, process_set: int) -> bool: ...
    def start_timeline(self, path: bytes, mark_cycles: bool, resumes: bool) -> None: ...
    def stop_timeline(self) -> None: ...
    def serve_bridges(self, local_rank: int, local_size: int) -> None: ...
    def take_mail(self) -> Parcel | DeviceBatch | None: ...
    def pin_thread(self, cpu: int, /) -> bool: ...
    def fail(self, reason: str) -> None: ...
    def fault(self) -> Fault | None: ...
    def await_stall(self) -> bool: ...
    def give_stacks(self, stacks: str) -> None: ...
    def failure(self) -> str | None: ...
    def shutdown(self) -> None: ...
