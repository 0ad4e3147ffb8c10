"""What `elastic.run` does with a checkpoint folder: resume from it, and write commits to it.

Only rank 0 touches the folder, so the hosts needn't share it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from roundel.core import world
from roundel.core.log import log
from roundel.core.settings import Settings
from roundel.elastic import _arrays, _format, _layout, _values
from roundel.elastic._errors import CheckpointError, Damaged
from roundel.elastic._folder import Folder
from roundel.elastic._state import State
from roundel.elastic._writer import Writer

_Result = TypeVar("_Result")

# The state that each folder belongs to in this process, and its layout when it first ran.
_owners: dict[Path, tuple[weakref.ref[State], _layout.Layout]] = {}


@contextlib.contextmanager
def checkpointed(state: State) -> Iterator[None]:
    """Resumes `state`, and writes its commits until the block ends. Every rank enters it."""
    settings = Settings.read()
    if settings.checkpoint_dir is None or state._checkpoints is not None:
        yield
        return
    with contextlib.ExitStack() as cleanup:
        checkpoints = Checkpoints(state, Path(settings.checkpoint_dir).absolute(), settings)
        checkpoints.start(cleanup)
        state._checkpoints = checkpoints
        cleanup.callback(setattr, state, "_checkpoints", None)
        try:
            yield
        except BaseException:
            try:
                checkpoints.flush()
            except CheckpointError as error:  # It mustn't hide why training ended.
                log(settings, f"error: {error}", "ERROR")
            raise
        checkpoints.flush()


class Checkpoints:
    def __init__(self, state: State, path: Path, settings: Settings) -> None:
        self._state = state
        self._path = path
        self._settings = settings
        self._is_root = state._rank() == 0
        self._has_checked = False
        self._unwritable: Exception | None = None

    def start(self, cleanup: contextlib.ExitStack) -> None:
        """Every rank calls it, and all raise if rank 0 can't use the folder."""
        state, is_first = self._state, self._path not in _owners
        if not is_first and _owners[self._path][0]() is not state:
            raise CheckpointError(
                f"{self._path} has the checkpoints of another state of this script. Before each "
                "state runs, set os.environ['ROUNDEL_CHECKPOINT_DIR'] to a folder of its own."
            )
        self._layout = state._starting_layout() if is_first else _owners[self._path][1]
        self._on_root(lambda: self._open(cleanup))
        if is_first:  # Later, the state in memory is ahead of the disk.
            self._resume()
            _owners[self._path] = weakref.ref(state), self._layout

    def committed(self) -> None:
        """Hands the snapshot to the writer. It waits for neither the disk nor another rank."""
        if not self._is_root:
            return
        if self._unwritable is not None:
            error, self._unwritable = self._unwritable, None
            raise error
        commit = {"ranks": _size(), "layout": self._layout, "state": self._state._export()}
        if not self._has_checked:
            _format.pack(commit, self._settings.checkpoint_allows_pickle)
            self._has_checked = True
        self._writer.offer(commit)

    def write_now(self) -> None:
        """Every rank calls it. All return when the disk has the last commit, or all raise."""
        self._on_root(self.flush)

    def flush(self) -> None:
        if self._is_root:
            try:
                self._writer.flush()
            except OSError as error:
                raise CheckpointError(self._describe(error)) from error

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        _arrays.require_safetensors()
        if caveat := self._state._caveat():
            self._warn(caveat)
        self._folder = Folder(self._path, self._warn)
        cleanup.callback(self._folder.close)
        self._writer = Writer(self._write, self._settings.checkpoint_interval_s, self._report)
        cleanup.callback(self._writer.close)

    def _resume(self) -> None:
        state = self._state
        arrays: dict[str, Any] = {}
        saved: dict[str, Any] = {}

        def load(path: Path) -> tuple[Path, Any, list[str]]:
            nonlocal arrays, saved
            document, arrays = _format.read(path)
            with _resuming_from(path):
                saved = self._decode(document, arrays)
                _layout.check_same(saved["layout"], self._layout)
            return path, document, list(arrays)

        found = self._on_root(lambda: self._folder.load_newest(load))
        if found is None:
            return
        path, document, keys = found
        # One at a time, as each is copied on its way.
        arrays = {key: state._bcast_object(arrays.get(key)) for key in keys}
        with _resuming_from(path):
            saved = saved or self._decode(document, arrays)
            try:
                state._import(saved["state"])
            except (LookupError, RuntimeError, TypeError, ValueError) as error:
                raise CheckpointError(f"The state didn't take its values: {error}") from error
        if self._is_root:
            log(self._settings, f"resuming from {path}")
        if saved["ranks"] != _size():
            state.on_reset()

    def _decode(self, document: Any, arrays: Any) -> dict[str, Any]:
        saved = _values.decode(document, arrays, self._settings.checkpoint_allows_pickle)
        match saved:
            case {"ranks": int(), "layout": dict(layout), "state": dict()} if all(
                type(part) is list and part and type(part[0]) is str for part in layout.values()
            ):
                return dict(saved)
        raise Damaged(f"{_format.VALUES} doesn't hold a state")

    def _write(self, commit: Any) -> None:
        self._folder.add(_format.pack(commit, self._settings.checkpoint_allows_pickle))

    def _report(self, error: Exception) -> None:
        """A disk may recover, and to stop would lose more. A value won't become writable."""
        if isinstance(error, OSError):
            message = f"error: {self._describe(error)} Training goes on; it will be retried."
            log(self._settings, message, "ERROR")
        else:
            self._unwritable = error

    def _describe(self, error: OSError) -> str:
        return (
            f"Can't write a checkpoint to {self._path}: {error.strerror or error}. "
            "Those written earlier are intact."
        )

    def _warn(self, message: str) -> None:
        log(self._settings, f"warning: {message}")

    def _on_root(self, action: Callable[[], _Result]) -> _Result:
        """Rank 0 acts, and every rank gets the result or the error."""
        result = problem = cause = None
        if self._is_root:
            try:
                result = action()
            except CheckpointError as error:
                problem, cause = str(error), error.__cause__
            except OSError as error:
                problem, cause = f"Can't use {self._path} for checkpoints: {error}", error
        outcome: tuple[_Result, str | None] = self._state._bcast_object((result, problem))
        if outcome[1] is not None:
            raise CheckpointError(outcome[1]) from cause
        return outcome[0]


@contextlib.contextmanager
def _resuming_from(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Can't resume from {path}. {error}") from error.__cause__


def _size() -> int:
    return world.current.membership.size if world.current else 1
