"""A gateway's links to the controllers, when it is a process of its own. It goes on serving without them."""

import asyncio
import ssl
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from common import limits
from common.contacts import Contacts, Dialling
from common.dialer import Caller, Dialer
from common.link import Link
from common.messages import REPLICA_PATH, Access, LinkMessage, ReplicaStatus
from gateway.liaison import Liaison


class Uplinks:
    """Has workers told to dial `address`, and passes on what the live controllers say."""

    def __init__(
        self,
        controllers: Iterable[str],
        address: str,
        admin_key: Callable[[], str | None],
        trust: ssl.SSLContext,
        liaison: Liaison,
        on_access: Callable[[list[Access]], None],
    ) -> None:
        self._contacts = Contacts(controllers)
        self._address = address
        self._liaison = liaison
        self._on_access = on_access
        self._said: dict[str, Access] = {}
        self._statuses: dict[Link, Callable[[], ReplicaStatus]] = {}
        self._is_leaving = False
        self._caller = Caller(
            kind="gateway",
            name=address,
            headers=lambda: {"authorization": f"Bearer {admin_key() or 'none'}"},
            trust=lambda _: trust,
            is_member=lambda: self._contacts.is_member,
        )

    async def keep(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._dialling = Dialling(tasks.create_task, self._wanted, self._dialer, self._serve)
            self._dialling.update()

    async def leave(self) -> None:
        """With a last report, so that no usage goes uncounted."""
        self._is_leaving = True
        for link, status in self._statuses.items():
            link.send(status())
            link.close()
        await asyncio.sleep(limits.HEARTBEAT_SECONDS / 5)

    def _wanted(self) -> set[str]:
        return set() if self._is_leaving else self._contacts.controllers()

    def _dialer(self, url: str) -> Dialer:
        return Dialer(self._caller, url, REPLICA_PATH, peer="controller")

    async def _serve(self, url: str, link: Link) -> None:
        def on_message(message: LinkMessage) -> None:
            if isinstance(message, Access):
                is_abridged = message.keys is None and url in self._said
                self._said[url] = replace(message, keys=self._said[url].keys) if is_abridged else message
                self._pass_on()
                if self._contacts.hear(url, message.directory):
                    self._dialling.update(self._contacts.duplicates)

        report = self._liaison.reporter()
        status = self._statuses[link] = lambda: ReplicaStatus(self._address, report())
        try:
            await link.run(on_message, status)
        finally:
            del self._statuses[link]
            self._said.pop(url, None)
            self._contacts.lose(url)
            self._pass_on()

    def _pass_on(self) -> None:
        said = sorted(self._said.values(), key=lambda access: access.directory.started_at)
        self._liaison.obey(said)
        if said:
            self._on_access(said)
