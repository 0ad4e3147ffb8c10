"""The thread that speaks for a rank while its script is busy or waiting."""

import sys
import threading
import traceback
from types import FrameType

from roundel._native import Cause, Engine
from roundel.core.rendezvous import Membership

_MOST_FRAMES = 12
_MOST_CHARACTERS = 3000
_OURS = ("roundel", "horovod")
# Where the threads of pools and loaders wait for work.
_IDLE = ("threading", "queue", "selectors", "concurrent.futures.thread", "multiprocessing")


class Monitor:
    """Gives the engine this rank's stacks in a stall, and tells the launcher of a fault."""

    def __init__(self, engine: Engine, membership: Membership) -> None:
        self._engine = engine
        self._membership = membership
        self._thread = threading.Thread(target=self._serve, name="roundel-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Call it after the engine's `shutdown`."""
        self._thread.join()

    def _serve(self) -> None:
        while self._engine.await_stall():
            self._engine.give_stacks(describe_threads())
        fault = self._engine.fault()
        # A stall's report is long, and rank 0 has written it.
        if fault and (fault.cause is not Cause.STALL or self._membership.rank == 0):
            self._membership.report(fault)


def describe_threads() -> str:
    """The stacks of the main thread and of others at work. Equal code gives equal text."""
    frames = sys._current_frames()
    main = frames.pop(threading.main_thread().ident or 0, None)
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("roundel-")}
    others = {
        _describe(frame)
        for ident, frame in frames.items()
        if ident not in ours and not _module(frame).startswith(_IDLE)
    }
    text = "\n  Another thread:\n".join([_describe(main) if main else "", *sorted(others)])
    return text.encode(errors="backslashreplace")[:_MOST_CHARACTERS].decode(errors="ignore")


def _describe(innermost: FrameType) -> str:
    frames = list(traceback.walk_stack(innermost))
    # Of a call into Roundel, the way in is enough.
    while len(frames) > 1 and all(_is_ours(frame) for frame, _ in frames[:2]):
        del frames[0]
    lines = traceback.StackSummary.extract(frames[_MOST_FRAMES - 1 :: -1]).format()
    return "  ...\n" * (len(frames) > _MOST_FRAMES) + "".join(lines).rstrip()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in _OURS
