"""Switches tf.data's autotuning off in a rank that has one core, and so nothing to tune.

Freeing an iterator wakes its tuning thread before it tells that thread to stop. If the thread runs
at once, as it often does on one core, it sleeps again for up to a minute, and the rank waits for
it. `fit` frees an iterator in every epoch.
"""

import functools
import os
from typing import Any

import tensorflow as tf

from roundel.core import world


@functools.cache
def intercept_iteration() -> None:
    kind = tf.compat.v2.data.Dataset
    iterate = kind.__iter__

    @functools.wraps(iterate)
    def intercepted(dataset: Any) -> Any:
        return iterate(_untuned(dataset) if _has_nothing_to_tune(dataset) else dataset)

    kind.__iter__ = intercepted


def _has_nothing_to_tune(dataset: Any) -> bool:
    """A script that has set the option either way keeps its choice."""
    is_on_one_core = world.current is not None and len(os.sched_getaffinity(0)) == 1
    return is_on_one_core and tf.executing_eagerly() and dataset.options().autotune.enabled is None


def _untuned(dataset: Any) -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
