import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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

# The `failure` attribute of each exception that the engine raises.
class Failure(enum.Enum):
    BAD_ARGUMENT = 1
    PRECONDITION = 2
    UNSUPPORTED_OP = 3
    JOB_ENDED = 4

class Operation:
    def done(self) -> bool: ...
    def wait(self) -> None: ...
    def allocated(self) -> list[tuple[NDArray[np.uint8], list[int]]]: ...
    @property
    def received_splits(self) -> list[int]: ...
    @property
    def value(self) -> int: ...

class Engine:
    def __init__(
        self,
        *,
        rank: int,
        size: int,
        host: str,
        cores: int,
        segment_fd: int,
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
        sends_weights: bool,
        labels: Sequence[str],
        origin: str,
        wait: bool,
        /,
    ) -> Operation: ...
    def count_step(self, watch: str, process_set: int) -> bool: ...
    def start_timeline(self, path: bytes, mark_cycles: bool) -> None: ...
    def stop_timeline(self) -> None: ...
    def serve_bridges(self, local_rank: int, local_size: int) -> None: ...
    def fail(self, reason: str) -> None: ...
    def shutdown(self) -> None: ...
