"""The other gateways and controllers of the cluster, which workers are told to dial too."""

import logging
from collections import Counter
from collections.abc import Iterable

from common.addresses import is_loopback, is_loopback_url
from common.messages import Directory

logger = logging.getLogger(__name__)


class AddressBook:
    def __init__(self) -> None:
        self.own: str | None = None  # how other controllers name this one, if there are any
        self.controllers: set[str] = set()
        self._gateways: Counter[str] = Counter()  # links: a gateway may be back before its old one has timed out

    def add_gateway(self, address: str) -> None:
        logger.info("The gateway at %s has joined.", address)
        self._gateways[address] += 1

    def remove_gateway(self, address: str, reason: str) -> None:
        self._gateways -= Counter([address])
        if address not in self._gateways:
            logger.info("The gateway at %s is lost: %s.", address, reason)

    def directory(self, client: str) -> Directory:
        """For the member that dialled from `client`. To one on another machine, our loopback would be its own."""

        def reachable(urls: Iterable[str]) -> list[str]:
            return sorted(url for url in urls if is_loopback(client) or not is_loopback_url(url))

        return Directory(["", *reachable(self._gateways)], reachable(self.controllers - {self.own}), self.own)
