"""Which accelerator a rank should use. `import roundel` loads this module, so it imports late."""

import os


def device() -> int:
    """The index of this rank's GPU, among those that this process can see.

    It is the local rank if the process sees all of its host's GPUs, and 0 if it sees only its own,
    or none. With more ranks than GPUs, the indices wrap around. It may be called before `init`,
    and neither imports a framework nor starts a driver.
    """
    from roundel.cluster.devices import device_index

    return device_index(*_place_on_host(), os.environ)


def _place_on_host() -> tuple[int, int]:
    """Among all of the launcher's processes, since those outside a smaller world have GPUs too."""
    from roundel.core import world
    from roundel.core.settings import Variables

    if world.current is not None:
        membership = world.current.membership
        return membership.launcher_local_rank, membership.launcher_local_size
    variables = Variables()
    return variables.integer("LOCAL_RANK", 0), variables.integer("LOCAL_SIZE", 1)
