"""Reads and writes HTTP bodies, within limits and a piece at a time."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from google.protobuf.message import DecodeError, Message
from isal import isal_zlib

from fedbeam.clients import protocol
from fedbeam.compression import gunzip
from fedbeam.errors import DataError, TooLargeError
from fedbeam.serving.connections import Connection

Kind = TypeVar("Kind", bound=Message)

_PIECE_BYTES = 256 << 10
_GZIP_HEADER_BYTES = 10


def is_gzipped(request: web.Request) -> bool:
    encoding = ",".join(request.headers.getall("Content-Encoding", [])).strip().lower()
    if encoding not in ("", "gzip"):
        raise web.HTTPBadRequest(text="The only Content-Encoding allowed is gzip.")
    return bool(encoding)


async def receive(
    request: web.Request, connection: Connection, write: Callable[[bytes], object], limit: int
) -> int:
    """Hands each piece of the request's body to `write`, and returns a checksum of the body.

    The checksum leaves out a gzip's header, whose time differs if a device compresses again.
    """
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    header = _GZIP_HEADER_BYTES if is_gzipped(request) else 0
    size = checksum = 0
    connection.wait_for_device()
    while not request.content.at_eof():
        async with asyncio.timeout(connection.stall_seconds):
            piece = await request.content.readany()
        checksum = isal_zlib.crc32(piece[max(header - size, 0) :], checksum)
        size += len(piece)
        if size > limit:
            raise _too_large(limit)
        write(piece)
        connection.advance(len(piece))
    connection.wait_for_server()
    return checksum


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


async def read_message(
    request: web.Request, connection: Connection, kind: type[Kind], limit: int
) -> Kind:
    received = bytearray()
    await receive(request, connection, received.extend, limit)
    body = bytes(received)
    try:
        return kind.FromString(inflated(body, limit) if is_gzipped(request) else body)
    except DecodeError:
        raise web.HTTPBadRequest(text="The body is not this call's protobuf message.") from None


def reply(message: Message) -> web.Response:
    return web.Response(body=message.SerializeToString(), content_type=protocol.PROTOBUF)


async def send(
    request: web.Request, connection: Connection, data: bytes, headers: dict[str, str]
) -> web.StreamResponse:
    """Sends data in pieces. Written whole, it would be copied for every slow connection."""
    response = web.StreamResponse(headers=headers)
    response.content_length = len(data)
    connection.wait_for_device()
    view = memoryview(data)
    try:
        await response.prepare(request)
        for at in range(0, len(data), _PIECE_BYTES):
            async with asyncio.timeout(connection.stall_seconds):
                await response.write(view[at : at + _PIECE_BYTES])
            connection.advance(_PIECE_BYTES)
    except (TimeoutError, ConnectionError):
        connection.drop()
    return response


def _too_large(limit: int) -> web.HTTPException:
    text = f"The body has more than {limit:,} bytes, before or after gunzipping."
    return web.HTTPRequestEntityTooLarge(limit, limit + 1, text=text)
