"""Answering a caller from a job's events, as one body or as a stream, in any dialect."""

import asyncio
import logging
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from common import limits
from common.errors import Problem, RequestError
from common.web import json_response
from gateway.dispatcher import Dispatcher
from gateway.job import Job, Update

logger = logging.getLogger(__name__)

WORKER_HEADER = "x-muster-worker"


class Dialect(Protocol):
    """How one job's events are written."""

    stream_type: str
    keep_alive: bytes

    def whole(self, updates: list[Update]) -> object:
        """The JSON body of a reply that is not streamed."""

    def events(self, updates: list[Update]) -> bytes:
        """The next part of a stream. Once the job has succeeded, that includes the stream's end."""

    def error_event(self, problem: Problem) -> bytes: ...


class Reply(Response):
    def __init__(self, dispatcher: Dispatcher, job: Job, dialect: Dialect, *, stream: bool) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._job = job
        self._dialect = dialect
        self._streamed = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._dispatcher.submit(self._job)
        hang_up = asyncio.create_task(self._fail_on_hang_up(receive))
        try:
            await (self._stream(send) if self._streamed else self._collect(scope, receive, send))
        except TimeoutError:
            logger.info("Request %s is dropped: its caller stopped reading.", self._job.request.id)
        finally:
            hang_up.cancel()
            self._dispatcher.withdraw(self._job)

    async def _fail_on_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.fail(Problem(499, "caller_hung_up", "The caller hung up."))

    async def _collect(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        while not job.ended:
            await self._changes_within(None)
        if job.problem:
            raise RequestError(job.problem)
        response = json_response(self._dialect.whole(sorted(job.read())))
        response.raw_headers += self._worker_header()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        job, dialect = self._job, self._dialect
        # The status line waits for a worker's word, so that a refusal is a true 4xx or 5xx.
        has_news = await self._changes_within(limits.KEEP_ALIVE_SECONDS)
        if job.problem and not job.served_by:
            raise RequestError(job.problem)
        headers = [
            (b"content-type", dialect.stream_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            *self._worker_header(),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            ended = job.ended
            body = dialect.events(job.read()) if has_news else dialect.keep_alive
            if job.problem:
                body += dialect.error_event(job.problem)
            async with asyncio.timeout(limits.STALL_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": not ended})
            if ended:
                return
            has_news = await self._changes_within(limits.KEEP_ALIVE_SECONDS)

    async def _changes_within(self, seconds: float | None) -> bool:
        changed = self._job.changed
        try:
            async with asyncio.timeout(seconds):
                await changed.wait()
        except TimeoutError:
            if not changed.is_set():
                return False
        changed.clear()
        return True

    def _worker_header(self) -> list[tuple[bytes, bytes]]:
        return [(WORKER_HEADER.encode(), worker.name.encode()) for worker in self._job.served_by[:1]]
