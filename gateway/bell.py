import asyncio
from collections.abc import Callable


class Bell:
    """Tells one listener that there is news. It rings for every token, so it does less than an `asyncio.Event`."""

    __slots__ = ("_has_news", "_listener", "stand_in")

    def __init__(self) -> None:
        self._has_news = False
        self._listener: asyncio.Future[None] | None = None
        # Waking a task costs more than a token's write. While the listener waits, this is asked first, and
        # says whether it has dealt with the news.
        self.stand_in: Callable[[], bool] | None = None

    def ring(self) -> None:
        if self.stand_in and (listener := self._listener) is not None and not listener.done():
            try:
                if self.stand_in():
                    return
            except Exception as error:  # it is the listener's to fail, not the ringer's
                listener.set_exception(error)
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
