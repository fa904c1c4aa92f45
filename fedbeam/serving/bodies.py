"""Reads and writes HTTP bodies, within limits and a piece at a time."""

import asyncio
import tempfile
import weakref
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from google.protobuf.message import DecodeError, Message

from fedbeam.compression import gunzip
from fedbeam.errors import DataError, TooLargeError
from fedbeam.serving.limits import Limits

Kind = TypeVar("Kind", bound=Message)

_PIECE_BYTES = 64 << 10


class Spool:
    """An upload that awaits its submit. Its file has no name, so a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_PIECE_BYTES // 4)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def write(self, piece: bytes) -> None:
        self._file.write(piece)

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def inflate(self, limit: int) -> None:
        content = inflated(self.read(), limit)
        self._file.seek(0)
        self._file.truncate()
        self._file.write(content)


def is_gzipped(request: web.Request) -> bool:
    encoding = ",".join(request.headers.getall("Content-Encoding", [])).strip().lower()
    if encoding not in ("", "gzip"):
        raise web.HTTPBadRequest(text="The only Content-Encoding allowed is gzip.")
    return bool(encoding)


async def receive(
    request: web.Request, write: Callable[[bytes], object], limit: int, stall_seconds: float
) -> None:
    """Hands each piece of the request's body to `write`."""
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    size = 0
    while True:
        async with asyncio.timeout(stall_seconds):
            piece = await request.content.readany()
        if not piece:
            return
        size += len(piece)
        if size > limit:
            raise _too_large(limit)
        write(piece)


def inflated(body: bytes, limit: int) -> bytes:
    try:
        content = gunzip(body, limit)
    except TooLargeError:
        raise _too_large(limit) from None
    except DataError as error:
        raise web.HTTPBadRequest(text=f"The body is a {error}.") from None
    if body and content is body:
        raise web.HTTPBadRequest(text="The body is no gzip, though its Content-Encoding says so.")
    return bytes(content)


async def read_message(request: web.Request, kind: type[Kind], limits: Limits) -> Kind:
    gzipped, received = is_gzipped(request), bytearray()
    await receive(request, received.extend, limits.message_bytes, limits.stall_seconds)
    body = bytes(received)
    try:
        return kind.FromString(inflated(body, limits.message_bytes) if gzipped else body)
    except DecodeError:
        raise web.HTTPBadRequest(text="The body is not this call's protobuf message.") from None


async def send(
    request: web.Request, data: bytes, headers: dict[str, str], stall_seconds: float
) -> web.StreamResponse:
    """Sends data in pieces. Written whole, it would be copied for every slow connection."""
    response = web.StreamResponse(headers=headers)
    response.content_length = len(data)
    try:
        await response.prepare(request)
        for at in range(0, len(data), _PIECE_BYTES):
            async with asyncio.timeout(stall_seconds):
                await response.write(data[at : at + _PIECE_BYTES])
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response


def _too_large(limit: int) -> web.HTTPException:
    text = f"The body has more than {limit:,} bytes, before or after gunzipping."
    return web.HTTPRequestEntityTooLarge(limit, limit + 1, text=text)
