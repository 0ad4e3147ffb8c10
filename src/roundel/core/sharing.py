"""Small values that all ranks tell each other before there is a transport."""

import json
from typing import Any

import numpy as np

from roundel.core.buffers import describe_array
from roundel.core.operations import Kind, start


def share(name: str, value: Any) -> list[tuple[list[int], Any]]:
    """Each distinct JSON value with the ranks that passed it, by lowest rank. All ranks call it.

    Equal values travel as one, so it is cheap at any scale if most ranks pass the same. On the
    carrier's thread it would wait behind the transfer that is running.
    """
    data = np.frombuffer(json.dumps(value, sort_keys=True).encode(), np.uint8)
    said: dict[bytes, list[int]] = {}
    for ranks, text in start(Kind.SHARE, [describe_array(data)], name=name, wait=True).shared:
        said.setdefault(text, []).extend(ranks)
    return [(sorted(ranks), json.loads(text)) for text, ranks in said.items()]
