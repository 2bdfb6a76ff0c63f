"""The workers that the controller has heard from. Nothing is stored: heartbeats rebuild it all."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from common.errors import Problem, RequestError, excerpt
from common.features import PLAIN_TEXT
from common.link import Link
from common.messages import Drain
from common.status import WorkerStatus

logger = logging.getLogger(__name__)

FORGET_SECONDS = 600.0  # how long a lost worker stays in the list


@dataclass(eq=False)
class Member:
    """One link's claim to a name."""

    name: str
    instance: str
    address: str
    link: Link | None = None  # once it is accepted
    status: WorkerStatus | None = None
    last_heard: float = 0.0
    lost: bool = False


class Registry:
    def __init__(self) -> None:
        self._members: dict[str, Member] = {}

    def join(self, name: str, instance: str, address: str) -> Member:
        self._forget_long_lost()
        holder = self._members.get(name)
        if holder and not holder.lost and holder.instance != instance:
            message = f"Another worker is named {name}. Stop it, or give this one another --name."
            raise RequestError(Problem(409, "name_in_use", message))
        member = self._members[name] = Member(name, instance, address)
        return member

    def hear(self, member: Member, status: WorkerStatus) -> None:
        if member.status is None or member.status.state != status.state:
            models = ", ".join(status.models)
            logger.info("Worker %s at %s is %s: %s.", member.name, member.address, status.state, models)
        member.status, member.last_heard = status, time.monotonic()
        # Of two links from one worker, the one that outlasts the other speaks for it.
        if (holder := self._members.get(member.name)) is None or holder.lost:
            self._members[member.name] = member

    def drain(self, name: str) -> None:
        member = self._members.get(name)
        if member is None or member.link is None or member.lost:
            linked = ", ".join(name for name, member in sorted(self._members.items()) if not member.lost)
            message = (
                f"No worker named {excerpt(name)} is linked to this controller. Those that are: {linked or 'none'}."
            )
            raise RequestError(Problem(404, "worker_not_found", message))
        member.link.send(Drain())

    def lose(self, member: Member, reason: str) -> None:
        member.lost = True
        if self._members.get(member.name) is not member:  # it is already back, on a newer link
            return
        if member.status and member.status.state == "draining":
            logger.info("Worker %s has left.", member.name)
            del self._members[member.name]
        else:
            logger.info("Worker %s is lost: %s.", member.name, reason)

    def describe(self) -> list[dict[str, Any]]:
        self._forget_long_lost()
        return [_describe(member, member.status) for _, member in sorted(self._members.items()) if member.status]

    def _forget_long_lost(self) -> None:
        cutoff = time.monotonic() - FORGET_SECONDS
        self._members = {
            name: member for name, member in self._members.items() if not member.lost or member.last_heard > cutoff
        }


def _describe(member: Member, status: WorkerStatus) -> dict[str, Any]:
    able = status.capabilities
    context = able.context_length if able else None
    return {
        "name": member.name,
        "backend": status.backend,
        "models": status.models,
        "state": "lost" if member.lost else status.state,
        "running": 0 if member.lost else status.running,
        "limit": status.limit,
        "address": member.address,
        "boot": status.boot,
        "last_heartbeat_s": round(time.monotonic() - member.last_heard, 1),
        "features": sorted(able.features) if able else [],
        "resumes": bool(able and able.vocabulary),
        "precision": able and able.precision,
        "context_length": context,
        "max_input_tokens": context and context - bool(able and able.features & PLAIN_TEXT),  # a reply needs one
        "max_total_tokens": able and able.max_total_tokens,
        **msgspec.structs.asdict(status.activity),
    }
