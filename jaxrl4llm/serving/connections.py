"""What every route needs of its connection."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

T = TypeVar("T")


class TooLarge(ValueError):
    """A body is over its limit."""


async def read_body(request: Request, most: int) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise TooLarge(f"the request is over {most:,} bytes; shorten it.")
    return bytes(body)


async def unless_gone(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. After the body, nothing else is received."""
    doing, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([doing, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not doing.done():
            raise ClientDisconnect
        return doing.result()
    finally:
        doing.cancel()
        leaving.cancel()
