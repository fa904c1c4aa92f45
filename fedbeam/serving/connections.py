"""Accepts connections up to a limit. When it is reached, idle and slow ones make room."""

import asyncio
import contextlib
import math
import resource
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from fedbeam.serving.limits import Limits

_SLOWEST_BYTES_PER_SECOND = 8 << 10
_GRACE_SECONDS = 2
_STALL_MARGIN = 1.02
_POLL_SECONDS = 0.02


class Paced:
    """A connection or spool, which a slow device loses to another when there is no room.

    Each byte earns a little time, so that sending a byte now and then is not enough to keep it.
    """

    kept_up_until = math.inf
    """The time up to which the device has earned it."""

    def wait_for_device(self) -> None:
        """Starts the clock."""
        self.kept_up_until = time.monotonic()

    def wait_for_server(self) -> None:
        """Stops the clock, as any delay is now ours."""
        self.kept_up_until = math.inf

    def advance(self, size: int, bytes_per_second: float = 0) -> None:
        earned = size / max(bytes_per_second, _SLOWEST_BYTES_PER_SECOND)
        self.kept_up_until = min(self.kept_up_until + earned, time.monotonic())


Held = TypeVar("Held", bound=Paced)


def furthest_behind(held: Iterable[Held]) -> Held | None:
    """Returns the one that should make room, or `None` if all keep up."""
    last = min(held, key=lambda each: each.kept_up_until, default=None)
    return last if last and time.monotonic() - last.kept_up_until >= _GRACE_SECONDS else None


class Connection(Paced):
    """One device's socket."""

    def __init__(self, accepted: socket.socket, stall_seconds: float) -> None:
        self._socket, self._stall_seconds = accepted, stall_seconds
        self._first_request = asyncio.get_running_loop().call_later(stall_seconds, self.drop)
        self.wait_for_device()

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def begin_request(self) -> None:
        self._first_request.cancel()
        self.wait_for_server()

    @contextlib.asynccontextmanager
    async def transfer(self) -> AsyncIterator[Callable[[int], None]]:
        """Yields a function to call with each piece's size. A stall raises TimeoutError."""
        now, seconds = asyncio.get_running_loop().time, self._stall_seconds

        def advance(size: int) -> None:
            self.advance(size)
            if (timeout.when() or 0) < now() + seconds:  # Not for each piece: timers are slow.
                timeout.reschedule(now() + _STALL_MARGIN * seconds)

        self.wait_for_device()
        async with asyncio.timeout(seconds) as timeout:
            yield advance

    def drop(self) -> None:
        """Ends the connection. Closing its transport would wait for the device to read."""
        self.wait_for_server()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Connections:
    """All of a server's connections.

    asyncio's own server accepts without a limit, and hides a connection during its TLS handshake.
    """

    def __init__(self, limits: Limits) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The other half is for the rounds, which run in this process.
        share = limits.connections if files == resource.RLIM_INFINITY else files // 2
        self._most, self._stall_seconds = min(limits.connections, share), limits.stall_seconds
        self._by_protocol: dict[asyncio.Protocol, Connection] = {}
        self._starting: set[asyncio.Task[None]] = set()
        self.is_crowded = False
        """Whether a new connection is waiting for room."""

    def __getitem__(self, protocol: asyncio.Protocol) -> Connection:
        if protocol not in self._by_protocol:
            raise ConnectionResetError
        return self._by_protocol[protocol]

    async def accept(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        """Gives each of the listener's connections a protocol, until it is cancelled."""
        loop = asyncio.get_running_loop()

        async def start(accepted: socket.socket, protocol: asyncio.Protocol) -> None:
            with contextlib.suppress(OSError):  # A failed handshake.
                await loop.connect_accepted_socket(lambda: protocol, accepted, ssl=tls)

        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError:  # The device has gone, or something else has used up the files.
                await self._make_room()
                continue
            protocol = new_protocol()
            self._by_protocol[protocol] = Connection(accepted, self._stall_seconds)
            task = loop.create_task(start(accepted, protocol))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)
            while len(self._by_protocol) > self._most and self._count_open() > self._most:
                self.is_crowded = True
                await self._make_room()
            self.is_crowded = False

    async def close(self) -> None:
        for connection in self._by_protocol.values():
            connection.drop()
        while self._count_open():
            await asyncio.sleep(_POLL_SECONDS)

    async def _make_room(self) -> None:
        if slowest := furthest_behind(self._by_protocol.values()):
            slowest.drop()
        await asyncio.sleep(0.001 if slowest else _POLL_SECONDS)

    def _count_open(self) -> int:
        self._by_protocol = {key: each for key, each in self._by_protocol.items() if each.is_open}
        return len(self._by_protocol)
