"""Decides which rank is to blame for a failed job, and words the reason."""

import contextlib
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from roundel._native import Cause
from roundel.core.rendezvous.server import Fault, Server
from roundel.launch.job import Failure
from roundel.launch.tracebacks import DEADLOCK, missed_rank

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)


@dataclass(frozen=True)
class Findings:
    """What is known of a job at one moment, before the launcher has ended any rank."""

    fatal: Fault | None  # It fails the job, whatever the scripts make of their errors.
    stall: Fault | None
    first: int | None  # The first rank to have failed.
    follows: bool  # Its world had failed before it did.
    earlier: list[int]  # The ranks that left before it, and are not known to have failed.
    is_open: bool  # A rank that has not ended yet may still prove to be the cause.

    @property
    def has_failed(self) -> bool:
        return self.fatal is not None or self.first is not None

    @property
    def frozen(self) -> int | None:
        return self.fatal.rank if self.fatal and self.fatal.cause is Cause.SILENCE else None


def fatal_fault(server: Server) -> Fault | None:
    """Across a cut, both sides blame each other. Only the side that reaches us gets a say."""
    faults = server.faults()
    return next(
        (
            each
            for each in faults
            if each.cause is Cause.SILENCE or each.reason.startswith(DEADLOCK)
        ),
        None,
    )


def investigate(server: Server, codes: Mapping[int, int]) -> Findings:
    """`codes` are those of the ranks that have ended by themselves.

    A rank that raises may take longer to exit than the ranks that fail because of it, so the
    order of leaving counts and not that of exits. Others can notice a death before the kernel
    closes the dead rank's connection, so a rank that a signal tore out of its world goes first.
    Those that left a failed world go last, after the one that the engine has named.
    """
    departures, faults = server.departures(), server.faults()
    named = {each.rank for each in faults if each.cause is Cause.ERROR}
    victims = _crashed_by_a_death(faults, codes)
    followers = ({each.rank for each in departures if each.follows} - named) | victims
    signalled = {rank for rank, code in codes.items() if code < 0} - victims
    departures.sort(key=lambda each: (each.follows, each.rank in followers))
    departures.sort(key=lambda each: not (each.abrupt and each.rank in signalled))
    ranks = [each.rank for each in departures]
    # A failed rank is missing only if a process that it left behind has taken its place.
    ranks += sorted(codes.keys() - ranks)
    first = next((rank for rank in ranks if codes.get(rank)), None)
    before = [] if first is None else ranks[: ranks.index(first)]
    earlier = [rank for rank in before if rank not in followers]
    follows = first in followers
    is_open = any(rank not in codes for rank in earlier) or (follows and not earlier)
    stall = next((each for each in faults if each.cause is Cause.STALL), None)
    return Findings(fatal_fault(server), stall, first, follows, earlier, is_open)


def _crashed_by_a_death(faults: list[Fault], codes: Mapping[int, int]) -> set[int]:
    """MPI may crash as it sends to a killed rank, whose connection outlasts its memory."""
    dead = {each.rank for each in faults if each.cause is Cause.DEATH}
    if all(codes.get(rank, -1) >= 0 for rank in dead):  # One that has no code yet may be large.
        return set()
    return {rank for rank, code in codes.items() if -code in _CRASHES} - dead


def judge(
    findings: Findings,
    codes: Mapping[int, int],
    last_codes: Mapping[int, int],
    host_of: Mapping[int, str],
    last_errors: Callable[[int], str],
) -> Failure:
    """Call it when all output is in. `last_codes` also has the ranks that the launcher ended."""
    first, earlier = findings.first, findings.earlier
    if findings.fatal:
        if (rank := findings.frozen) is None:
            return Failure(findings.fatal.reason.rstrip())
        why = f"rank {rank} on {host_of[rank]} stopped answering, and was killed.\n"
        reason = findings.fatal.reason
        return Failure(why + reason[:1].upper() + reason[1:], rank, -signal.SIGKILL)
    assert first is not None
    if findings.stall and findings.follows:  # A rank's traceback has the rest.
        return Failure(findings.stall.reason.partition("\n")[0], last_errors=last_errors(first))
    if earlier and (missed := missed_rank(last_errors(first))) is not None:
        rank = missed if missed in earlier else earlier[0]  # A smaller world has its own numbers.
        how = ending(codes[rank]) if rank in codes else "left the job"
        why = f"rank {rank} on {host_of[rank]} {how} while others still needed it."
        if rank not in codes:
            why += " It had not exited, and was stopped."
        return Failure(why, rank, last_codes.get(rank, -signal.SIGKILL), last_errors(rank))
    why = f"rank {first} on {host_of[first]} {ending(codes[first])}."
    if earlier:
        why += f"\nRank {earlier[0]} had left the job before that. "
        why += "If others still needed it, that is the cause."
    elif codes[first] < 0:  # Of two deaths, the order is not always known.
        others = (rank for rank, code in codes.items() if code < 0 and code != codes[first])
        if (rank := next(others, None)) is not None:
            why += f"\nRank {rank} on {host_of[rank]} {ending(codes[rank])} at about the same time."
    return Failure(why, first, codes[first], last_errors(first))


def ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
