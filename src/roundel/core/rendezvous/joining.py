"""Finds out who started this process, and joins the world in that launcher's way."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from roundel.core.errors import HorovodInternalError
from roundel.core.rendezvous import client
from roundel.core.rendezvous.client import Request
from roundel.core.rendezvous.foreign import Task, detect
from roundel.core.rendezvous.membership import Membership
from roundel.core.rendezvous.ranks import MAX_RANKS, check_members
from roundel.core.rendezvous.ticket import Ticket
from roundel.core.settings import SettingError, Variables


def connect(
    members: Sequence[int] | None,
    timeout_s: float,
    environ: Mapping[str, str] = os.environ,
    comm: Any = None,
) -> Membership:
    variables = Variables(environ)
    if comm is None and variables.text("RENDEZVOUS"):
        task, size, ticket = _from_our_launcher(variables)
        request = Request(task, size, check_members(members, task.rank, size), timeout_s, environ)
        return client.join(request, ticket, "its launcher")
    other = detect(environ)
    if comm is not None or (other and other.size != 1):
        raise HorovodInternalError("init: start the job with `roundel run -np N`.")
    return client.alone(Request(Task("", 0, 1), 1, check_members(members, 0, 1), 0, environ))


def _from_our_launcher(variables: Variables) -> tuple[Task, int, Ticket]:
    for name in ("RANK", "SIZE", "SECRET_KEY"):
        if variables.text(name) is None:
            raise SettingError(
                f"ROUNDEL_RENDEZVOUS is set but ROUNDEL_{name} is not. "
                "Pass on all the variables that the launcher sets."
            )
    rank, size = variables.integer("RANK", 0), variables.integer("SIZE", 1)
    if not 1 <= size <= MAX_RANKS:
        raise variables.error("SIZE", f"from 1 to {MAX_RANKS}")
    if rank >= size:
        raise variables.error("RANK", f"below the job's size, {size}")
    try:
        ticket = Ticket.of(variables.text("RENDEZVOUS") or "", variables.text("SECRET_KEY") or "")
    except ValueError:
        raise variables.error("RENDEZVOUS", "as the launcher set it") from None
    if variables.text("LOCAL_RANK") and variables.text("LOCAL_SIZE"):
        local = variables.integer("LOCAL_RANK", 0), variables.integer("LOCAL_SIZE", 1)
        return Task("roundel", rank, size, *local), size, ticket
    if ticket.addresses or variables.text("PRETEND_HOST"):
        return Task("roundel", rank, size), size, ticket
    return Task("roundel", rank, size, rank, size), size, ticket
