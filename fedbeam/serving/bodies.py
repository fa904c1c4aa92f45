"""Reads and writes HTTP bodies, within limits and a piece at a time."""

from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from google.protobuf.message import DecodeError, Message
from isal import isal_zlib

from fedbeam.clients import protocol
from fedbeam.compression import gunzip
from fedbeam.errors import DataError, TooLargeError
from fedbeam.serving.connections import Connection
from fedbeam.serving.open_round import OpenRound
from fedbeam.serving.spools import Spool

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
) -> None:
    """Hands each piece of the request's body to `write`."""
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    size = 0
    async with connection.transfer() as advance:
        while not request.content.at_eof():
            # Unlike `readany`, this keeps aiohttp from pausing the socket after each piece.
            piece = await request.content.read(_PIECE_BYTES)
            size += len(piece)
            if size > limit:
                raise _too_large(limit)
            write(piece)
            advance(len(piece))
    connection.wait_for_server()


async def checksum(
    request: web.Request, connection: Connection, limit: int, write: Callable[[bytes], object] = len
) -> int:
    """Receives the body, and returns a checksum by which to recognize a repeat of it.

    The checksum leaves out a gzip's header, whose time differs if a device compresses again.
    """
    crc, header = 0, _GZIP_HEADER_BYTES if is_gzipped(request) else 0

    def add(piece: bytes) -> None:
        nonlocal crc, header
        crc, header = isal_zlib.crc32(piece[header:], crc), max(header - len(piece), 0)
        write(piece)

    await receive(request, connection, add, limit)
    return crc


async def spool_upload(
    request: web.Request, connection: Connection, round: OpenRound, spool: Spool, limit: int
) -> int:
    """Fills the spool with the body, less any gzip, and returns the body's checksum."""
    crc = await checksum(request, connection, limit, spool.write)
    spool.wait_for_server()
    if is_gzipped(request):
        await round.in_worker(lambda: spool.replace(_inflated(spool.read(), limit)))
    return crc


def _inflated(body: bytes, limit: int) -> bytes:
    try:
        content = gunzip(body, limit)
    except TooLargeError:
        raise _too_large(limit) from None
    except DataError as error:
        raise web.HTTPBadRequest(text=f"The body is a {error}.") from None
    if body and content is body:
        raise web.HTTPBadRequest(
            text="The body is not gzipped, though its Content-Encoding says so."
        )
    return bytes(content)


async def read_message(
    request: web.Request, connection: Connection, kind: type[Kind], limit: int
) -> Kind:
    received, gzipped = bytearray(), is_gzipped(request)
    await receive(request, connection, received.extend, limit)
    body = bytes(received)
    try:
        return kind.FromString(_inflated(body, limit) if gzipped else body)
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
    view = memoryview(data)
    try:
        async with connection.transfer() as advance:
            await response.prepare(request)
            for at in range(0, len(data), _PIECE_BYTES):
                await response.write(view[at : at + _PIECE_BYTES])
                advance(_PIECE_BYTES)
    except (TimeoutError, ConnectionError):
        connection.drop()
    return response


def _too_large(limit: int) -> web.HTTPException:
    text = f"The body has more than {limit:,} bytes, before or after gunzipping."
    return web.HTTPRequestEntityTooLarge(limit, limit + 1, text=text)
