"""The listening socket and its certificate."""

import errno
import socket
import ssl
from pathlib import Path

from common import limits
from common.errors import SetupError


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise SetupError(f"Port {port} is in use. Stop what holds it, or choose another with --port.") from None
        if code == errno.EACCES:
            raise SetupError(f"This user may not listen on port {port}. Choose one above 1023 with --port.") from None
        raise SetupError(f"Cannot listen on {host!r}. Give --host an address of this machine, or 0.0.0.0.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # ends a connection whose reader has stopped, with what it buffers
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.STALL_SECONDS * 1000))
    return listener


def check_certificate(certfile: Path | None, keyfile: Path | None) -> None:
    if certfile is None:
        if keyfile is not None:
            raise SetupError("--ssl-keyfile needs its certificate. Pass --ssl-certfile too.")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise SetupError(
            f"Cannot use the certificate {certfile} ({error.strerror}). "
            "Give --ssl-certfile and --ssl-keyfile a matching pair in PEM, without a password."
        ) from None
