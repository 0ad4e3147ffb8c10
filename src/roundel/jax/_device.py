from typing import Any

import jax

from roundel.core.device import device
from roundel.jax import _compat


def use_device() -> None:
    """Makes this rank's accelerator the default device, and if it still can, the only one.

    Call it after `init` and before the first array. Without an accelerator it does nothing.
    """
    index = device()
    _compat.start_only(index)
    devices = jax.local_devices()
    mine = devices[index % len(devices)]
    if mine.platform == "cpu":
        return
    if strays := {each for each in _in_use() if each.platform == mine.platform} - {mine}:
        raise RuntimeError(
            f"use_device() came too late: this rank's device is {mine}, and JAX has put arrays on "
            f"{min(map(str, strays))}. Call it right after init(), before making any array or key."
        )
    jax.config.update("jax_default_device", mine)


def likeliest(platform: str) -> Any:
    """The device that this rank computes on. An array on another would claim most of its memory."""
    devices = jax.local_devices(backend=platform)
    candidates = [jax.config.values["jax_default_device"], *_in_use(), *devices]
    return next(each for each in candidates if each in devices)


def _in_use() -> set[Any]:
    return {each for array in jax.live_arrays() for each in array.devices()}
