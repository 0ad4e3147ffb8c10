"""Calls into a library that may wait for a peer for good."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

Result = TypeVar("Result")

_CHECK_S = 0.5


def within(
    seconds: float, work: Callable[[], Result], check: Callable[[], None] = lambda: None
) -> Result:
    """Runs `work` on a thread that can be left behind. 0 is no limit, and `check` may raise too."""
    outcome: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="roundel-attempt", daemon=True).start()
    started = time.monotonic()
    while not futures.wait([outcome], timeout=_CHECK_S).done:
        check()
        if 0 < seconds < time.monotonic() - started:
            raise TimeoutError(f"It did not answer within {seconds:g} s.")
    return outcome.result()
