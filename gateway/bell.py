import asyncio


class Bell:
    """Tells one listener that there is news. It rings for every token, so it does less than an `asyncio.Event`."""

    __slots__ = ("_has_news", "_listener")

    def __init__(self) -> None:
        self._has_news = False
        self._listener: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self._has_news = True
        self.wake()

    def wake(self) -> None:
        """Ends a wait without news."""
        if (listener := self._listener) is not None and not listener.done():
            listener.set_result(None)

    async def wait(self) -> bool:
        """Whether it has rung since the last wait."""
        if not self._has_news:
            self._listener = asyncio.get_running_loop().create_future()
            await self._listener
        has_news, self._has_news = self._has_news, False
        return has_news
