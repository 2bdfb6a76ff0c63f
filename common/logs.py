"""Logging: one line an event, on standard error. Prompts and secrets are never logged."""

import logging

_OUR_PACKAGES = ("common", "controller", "gateway", "muster", "workers")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}"


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
