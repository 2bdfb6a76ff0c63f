"""Dialling out to a controller or a gateway, for ever."""

import asyncio
import logging
import random
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from common.addresses import is_loopback
from common.errors import SetupError, first_line
from common.link import FRAME_BYTES, Link, LinkLostError
from common.messages import INSTANCE_HEADER, NAME_HEADER, PROTOCOL_HEADER, PROTOCOL_VERSION
from common.secrets import JOIN_TOKEN, SecretStore
from workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 2.0
_FINAL_REFUSALS = ("invalid_join_token", "protocol_mismatch")


class _Refusal(msgspec.Struct):
    message: str
    code: str


class Dialer:
    def __init__(
        self, settings: WorkerSettings, url: str, path: str, *, peer: str | None, is_member: Callable[[], bool]
    ) -> None:
        """Trouble is reported as being with `peer`; None leaves all but refusals to another dialer of this URL.

        Until the worker `is_member` of a cluster, a refusal that waiting cannot mend raises `SetupError`.
        """
        self._settings = settings
        self._url = url
        self._path = path
        self._peer = peer
        self._is_member = is_member
        self._has_joined = False
        self._last_trouble = ""

    async def keep_linked(self, serve: Callable[[Link], Awaitable[None]]) -> NoReturn:
        delay = _FIRST_DELAY_SECONDS
        while True:
            if connection := await self._dial():
                delay = _FIRST_DELAY_SECONDS
                try:
                    await serve(Link(_DialledSocket(connection)))
                except LinkLostError as loss:
                    await asyncio.sleep(delay)  # if the peer was our parent, we are about to end too
                    self._report("away", f"Lost the {self._peer} at {self._url} ({loss}); trying again.")
                finally:
                    connection.transport.abort()  # a polite close would wait for a peer that may be gone
            await asyncio.sleep(random.uniform(delay / 2, delay))
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)

    async def _dial(self) -> ClientConnection | None:
        try:
            connection = await connect(
                f"ws{self._url.removeprefix('http')}{self._path}",
                additional_headers=self._headers(),
                ssl=self._tls() if self._url.startswith("https") else None,
                proxy=None,
                compression=None,
                ping_interval=None,
                max_size=FRAME_BYTES,
                open_timeout=5,
            )
        except InvalidStatus as answer:
            self._refused(answer.response.status_code, bytes(answer.response.body))
            return None
        except (OSError, EOFError, WebSocketException) as error:
            self._report(
                "away",
                f"Cannot reach the {self._peer} at {self._url} ({first_line(error)}). Start it, or correct "
                "--controller-address; this worker keeps trying.",
            )
            return None
        if self._peer:
            logger.info("Joined the %s at %s as %s.", self._peer, self._url, self._settings.name)
        if (
            not self._has_joined
            and self._url.startswith("http:")
            and not is_loopback(urlsplit(self._url).hostname or "")
        ):
            self._report("plain", "This link is not encrypted. On a network that you do not trust, use https.")
        self._has_joined, self._last_trouble = True, ""
        return connection

    def _refused(self, status: int, body: bytes) -> None:
        try:
            refusal = msgspec.json.decode(body, type=dict[str, _Refusal])["error"]
        except (msgspec.DecodeError, KeyError):
            refusal = _Refusal(
                f"HTTP {status} for {self._path}: check --controller-address, and that any proxy passes WebSockets.",
                str(status),
            )
        message = f"{self._url} refused this worker. {refusal.message}"
        if refusal.code in _FINAL_REFUSALS and not self._is_member():
            raise SetupError(message)
        self._report(refusal.code, f"{message} This worker keeps trying.")

    def _report(self, trouble: str, message: str) -> None:
        if trouble != self._last_trouble and (self._peer or trouble not in ("away", "plain")):
            logger.warning("%s", message)
        self._last_trouble = trouble

    def _headers(self) -> dict[str, str]:
        settings = self._settings
        # Read anew each time: a controller on this machine may only now have made it.
        token = settings.join_token or SecretStore(Path(settings.state_dir)).find(JOIN_TOKEN)
        return {
            "authorization": f"Bearer {token or 'none'}",
            PROTOCOL_HEADER: str(PROTOCOL_VERSION),
            NAME_HEADER: settings.name,
            INSTANCE_HEADER: settings.instance,
        }

    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._settings.pinned_certificate)
        if self._settings.pinned_certificate:
            context.check_hostname = False
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


class _DialledSocket:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def send(self, frame: bytes) -> None:
        try:
            await self._connection.send(frame)
        except ConnectionClosed:
            raise LinkLostError("the connection closed") from None

    async def receive(self) -> bytes:
        try:
            return await self._connection.recv(decode=False)
        except ConnectionClosed:
            raise LinkLostError("the connection closed") from None
