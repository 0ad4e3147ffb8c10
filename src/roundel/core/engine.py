"""Starting the native engine."""

from roundel._native import Engine
from roundel.core.rendezvous import Membership
from roundel.core.settings import Settings


def start_engine(membership: Membership, settings: Settings) -> Engine:
    """Also makes it the engine that the frameworks' bridges use."""
    engine = Engine(
        rank=membership.rank,
        hosts=membership.hosts,
        host_of=membership.host_of,
        cores=membership.cores,
        segment_fd=membership.segment_fd,
        parent_fd=membership.parent_fd,
        child_fds=membership.child_fds,
        fusion_bytes=settings.fusion_bytes,
        silence_s=settings.heartbeat_timeout_s,
        start_timeout_s=settings.start_timeout_s,
        hold_s=settings.hold_s,
        stall_warning_s=settings.stall_warning_s,
        stall_shutdown_s=settings.stall_shutdown_s,
        warns=settings.log_level not in ("ERROR", "FATAL"),
        log_hides_time=settings.log_hides_time,
        check=settings.check,
    )
    engine.serve_bridges(membership.local_rank, membership.local_size)
    return engine
