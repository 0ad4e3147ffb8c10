"""Merges many streams into one, a line at a time, while unfinished lines still show."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

SHOW_PARTIAL_S = 0.1  # An unfinished line shows after this long; `print` writes in pieces.
BREAK_IN_S = 1.0  # How long other output waits for an unfinished line, before it is cut.
MAX_HELD_BYTES = 1 << 20  # Per source. Beyond this, nothing waits.

# A carriage return starts a progress bar over, which would overwrite the prefix.
_LINE_START = re.compile(rb"\n(?=.)|\r(?=[^\n])", re.DOTALL)


@dataclass(eq=False)
class Source:
    prefix: bytes
    write: Callable[[bytes], None]
    held: bytearray = field(default_factory=bytearray)
    held_since: float = 0.0
    last_shown: bytes = b"\n"
    ended: bool = False


class Merger:
    """The sources that share one destination. At most one of them has a line open there."""

    def __init__(self, timestamps: bool = False) -> None:
        self._timestamps = timestamps
        self._waiting: dict[Source, None] = {}  # An ordered set.
        self._open: Source | None = None

    def add(self, source: Source, data: bytes, now: float) -> None:
        """No `data` means that the source has ended."""
        if not source.held:
            source.held_since = now
        source.held += data
        source.ended = not data
        self._waiting[source] = None

    def flush(self, now: float) -> float:
        """Writes what is due, and returns the time at which to call again."""
        if self._open is not None and self._open in self._waiting:
            self._show_lines(self._open, now)
        if self._open is not None:
            self._show(self._open, len(self._open.held))
        # Whole lines go first, so that they don't queue behind a line that opens now.
        for source in list(self._waiting):
            if self._open is None or (source.held and self._due(source) <= now):
                self._show_lines(source, now)
        for source in list(self._waiting):
            if source.held and self._due(source) <= now:
                self._show(source, len(source.held))
            if not source.held:
                del self._waiting[source]
        return min(map(self._due, self._waiting), default=math.inf)

    def _due(self, source: Source) -> float:
        if len(source.held) > MAX_HELD_BYTES:
            return -math.inf
        return source.held_since + (SHOW_PARTIAL_S if self._open is None else BREAK_IN_S)

    def _show_lines(self, source: Source, now: float) -> None:
        if source.ended and (source.held[-1:] or source.last_shown) != b"\n":
            source.held += b"\n"
        if length := source.held.rfind(b"\n") + 1:
            self._show(source, length)
            source.held_since = now

    def _show(self, source: Source, length: int) -> None:
        if not length:
            return
        if self._open not in (None, source):
            self._cut()
        data = source.last_shown + source.held[:length]
        del source.held[:length]
        prefix = (time.asctime().encode() if self._timestamps else b"") + source.prefix
        source.write(_LINE_START.sub(lambda match: match[0] + prefix, data)[1:])
        source.last_shown = data[-1:]
        self._open = None if source.last_shown == b"\n" else source

    def _cut(self) -> None:
        assert self._open is not None
        self._open.write(b"\n")
        self._open.last_shown = b"\n"
