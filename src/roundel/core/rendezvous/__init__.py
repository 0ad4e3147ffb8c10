"""How the ranks of a job find each other: the launcher runs a `Server`, and `init` connects."""

from roundel.core.rendezvous.joining import connect
from roundel.core.rendezvous.membership import Membership
from roundel.core.rendezvous.network import own_addresses
from roundel.core.rendezvous.ranks import MAX_LOCAL_RANKS, MAX_RANKS
from roundel.core.rendezvous.server import Server

__all__ = ["MAX_LOCAL_RANKS", "MAX_RANKS", "Membership", "Server", "connect", "own_addresses"]
