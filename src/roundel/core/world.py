"""The job that this process is part of, from `init` to `shutdown`."""

from dataclasses import dataclass

from roundel import _native
from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings


@dataclass(frozen=True)
class World:
    engine: _native.Engine
    membership: Membership
    settings: Settings


current: World | None = None


def require(error: type[Exception] = ValueError) -> World:
    if current is None:
        raise error(_native.NOT_INITIALIZED)
    return current
