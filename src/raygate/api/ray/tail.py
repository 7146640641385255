"""Cuts a log into WebSocket messages at line ends, as Ray's tail does. Some clients parse each message alone."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

LONGEST_MESSAGE = 4 * 2**20 - 1
"""A message's most bytes, since Ray's client fails on more. A longer line is cut, which bounds a tail's memory."""
LINE_TIMEOUT = 1.5
"""How many seconds an unfinished line waits for its end. On Ray it waits between one and two."""


async def messages(
    chunks: AsyncIterator[bytes], more_is_stored: Callable[[], Awaitable[bool]]
) -> AsyncGenerator[str, None]:
    """Yield the text of `chunks`, which may be cut anywhere, in pieces that end where a line does.

    An unfinished line is yielded after LINE_TIMEOUT, unless `more_is_stored` says that only the reading is slow.
    """
    loop, lines = asyncio.get_running_loop(), _LineBuffer()
    deadline: float | None = None
    while True:
        # In a task, since a timeout around the read would end the iterator.
        reading = asyncio.ensure_future(anext(chunks, None))
        try:
            while deadline and not (await asyncio.wait([reading], timeout=max(deadline - loop.time(), 0)))[0]:
                if await more_is_stored() or reading.done():
                    deadline = loop.time() + LINE_TIMEOUT
                else:
                    yield lines.take_rest()
                    deadline = None
            chunk = await reading
        finally:
            reading.cancel()
        for message in lines.feed(chunk or b"", final=chunk is None):
            yield message
            deadline = None
        if chunk is None:
            return
        if lines.held and deadline is None:
            deadline = loop.time() + LINE_TIMEOUT


class _LineBuffer:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = bytearray()
        """The unfinished line, as valid UTF-8."""

    def feed(self, chunk: bytes, final: bool) -> list[str]:
        """Add a chunk of the log, and return the messages that it completes. With `final`, the rest too."""
        self.held += self._decoder.decode(chunk, final).encode()
        complete = []
        while end := self._message_end():
            complete.append(self.held[:end].decode())
            del self.held[:end]
        return [*complete, self.take_rest()] if final and self.held else complete

    def take_rest(self) -> str:
        """Return the unfinished line, and empty the buffer."""
        rest, self.held = self.held, bytearray()
        return rest.decode()

    def _message_end(self) -> int:
        # To Ray a carriage return ends a line too, so a progress bar is not held back.
        end = max(self.held.rfind(mark, 0, LONGEST_MESSAGE) for mark in (b"\n", b"\r")) + 1
        if not end and len(self.held) > LONGEST_MESSAGE:
            return len(self.held[:LONGEST_MESSAGE].decode(errors="ignore").encode())  # Not inside a character.
        return end
