"""What a state consists of when a job starts, by which a changed model is told from the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from roundel.elastic._errors import CheckpointError
from roundel.elastic._values import MAX_DEPTH

# For each part, what it is. A second item is a name for people, which may change between runs.
Layout = dict[str, list[str]]


def of_value(path: str, value: Any, within: tuple[int, ...] = ()) -> Layout:
    """The arrays of any framework in a nest of dicts, lists and tuples."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return {path: [_describe(value)]} if value.shape is not None else {}
    is_nest = isinstance(value, dict | list | tuple)
    if not is_nest or id(value) in within or len(within) > MAX_DEPTH:
        return {}
    layout: Layout = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str | int):
            layout |= of_value(f"{path}/{key}", item, (*within, id(value)))
    return layout


def of_variables(names: Sequence[str], values: Sequence[Any]) -> Layout:
    """By position, as TensorFlow and Keras number their names by what else has been built."""
    return {
        f"variable {index}": [_describe(value), name]
        for index, (name, value) in enumerate(zip(names, values, strict=True))
    }


def _describe(array: Any) -> str:
    if not hasattr(array, "dtype") or getattr(array.dtype, "kind", "") in ("S", "U"):
        return "text"  # Its dtype changes with its length.
    dtype = str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")
    return f"{dtype}{list(array.shape)}"


def check_same(saved: Mapping[str, Sequence[str]], current: Layout) -> None:
    differences = []
    for key in {**current, **saved}:
        then, now = saved.get(key, ["missing"]), current.get(key, ["missing"])
        if then[0] != now[0]:
            name = "".join(f" ({each})" for each in now[1:] or then[1:])
            differences.append(f"{key}{name} is {then[0]} in the checkpoint, and {now[0]} here")
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise CheckpointError(
            f"The state has changed since: {'; '.join(differences[:3])}{more}. "
            "Build it as before, or use another folder to start from the beginning."
        )
