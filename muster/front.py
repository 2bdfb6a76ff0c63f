"""What a controller's gateway and one that runs alone have in common."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

from common import limits
from common.addresses import base_url, is_loopback
from common.serving.listener import check_certificate, listen
from gateway.dispatcher import Dispatcher
from gateway.settings import GatewaySettings
from muster.flags import GatewayFlags, comma_list
from muster.welcome import Endpoint

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def listening(flags: GatewayFlags) -> Iterator[tuple[socket.socket, Endpoint]]:
    check_certificate(flags.ssl_certfile, flags.ssl_keyfile)
    with listen(flags.host, flags.port) as listener:
        host, port = listener.getsockname()[:2]
        endpoint = Endpoint(host, port, flags.ssl_certfile is not None, _advertised_url(flags))
        if not is_loopback(endpoint.host) and not endpoint.secure:
            logger.warning("Traffic is not encrypted. On a network that you do not trust, pass --ssl-certfile.")
        yield listener, endpoint


def _advertised_url(flags: GatewayFlags) -> str | None:
    if not (address := flags.advertise_address):
        return None
    return base_url(address if "://" in address or not flags.ssl_certfile else f"https://{address}", "a gateway's")


def gateway_settings(
    flags: GatewayFlags, join_token: str, admin_key: str, api_keys: tuple[str, ...]
) -> GatewaySettings:
    return GatewaySettings(
        join_token=join_token,
        admin_key=admin_key,
        api_keys=api_keys,
        allowed_hosts=comma_list(flags.allowed_hosts),
        allowed_origins=tuple(origin.rstrip("/").lower() for origin in comma_list(flags.allowed_origins)),
        allowed_image_hosts=comma_list(flags.allowed_image_hosts),
        dispatch_method=flags.dispatch_method,
        max_queue=flags.max_queue,
        queue_timeout=flags.queue_timeout,
    )


async def close_gracefully(dispatcher: Dispatcher) -> None:
    """Takes no more requests, and gives the open ones a while to end."""
    dispatcher.is_closing = True
    if jobs := dispatcher.jobs():
        logger.info("Waiting up to %g s for %d open requests.", limits.CLOSING_SECONDS, len(jobs))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limits.CLOSING_SECONDS):
            while dispatcher.jobs():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
