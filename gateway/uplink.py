"""A gateway's links to the controllers, when it is a process of its own. It goes on serving without them."""

import asyncio
import ssl
from collections.abc import Callable, Iterable

from common.contacts import Contacts, Dialling
from common.dialer import Caller, Dialer
from common.link import Link
from common.messages import REPLICA_PATH, Access, LinkMessage, ReplicaStatus


async def keep_uplinks(
    controllers: Iterable[str],
    address: str,
    admin_key: Callable[[], str | None],
    trust: ssl.SSLContext,
    on_access: Callable[[list[Access]], None],
) -> None:
    """Has workers told to dial `address`, and passes on whom the live controllers say to let in."""
    contacts = Contacts(controllers)
    said: dict[str, Access] = {}
    caller = Caller(
        kind="gateway",
        name=address,
        headers=lambda: {"authorization": f"Bearer {admin_key() or 'none'}"},
        trust=lambda _: trust,
        is_member=lambda: contacts.is_member,
    )

    async def serve(url: str, link: Link) -> None:
        def on_message(message: LinkMessage) -> None:
            if isinstance(message, Access):
                said[url] = message
                on_access([said[each] for each in sorted(said)])
                if contacts.hear(url, message.directory):
                    dialling.update(contacts.duplicates)

        try:
            await link.run(on_message, lambda: ReplicaStatus(address))
        finally:
            said.pop(url, None)
            contacts.lose(url)

    def dialer(url: str) -> Dialer:
        return Dialer(caller, url, REPLICA_PATH, peer="controller")

    async with asyncio.TaskGroup() as tasks:
        dialling = Dialling(tasks.create_task, contacts.controllers, dialer, serve)
        dialling.update()
