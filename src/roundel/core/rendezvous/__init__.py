"""How the ranks of a job find each other: the launcher runs a `Server`, and `init` connects."""

from roundel.core.rendezvous.client import Membership, connect
from roundel.core.rendezvous.protocol import MAX_RANKS
from roundel.core.rendezvous.server import Server

__all__ = ["MAX_RANKS", "Membership", "Server", "connect"]
