"""An HTTP proxy that is slow or refuses when told to. It is light, so that it adds little else.

Usage: cloud_proxy.py PORT UPSTREAM_URL
"""

import asyncio
import collections
import contextlib
import dataclasses
import json
import random
import re
import sys


@dataclasses.dataclass
class Settings:
    delay: float = 0.0
    refused_share: float = 0.0
    most_refused: int = 1 << 60
    statuses: tuple = (429, 503)
    body: str = ""
    """That of each refusal."""
    unconditional: bool = False
    """Whether to drop the condition of each write, as some stores do."""
    only: str = ""
    """Requests whose first line lacks this text pass untouched."""
    header: str = ""
    """Requests whose headers hold this text are counted apart."""


class Proxy:
    def __init__(self, upstream_port):
        self.upstream_port, self.settings = upstream_port, Settings()
        self.counts, self.waiting, self.random = collections.Counter(), 0, random.Random(0)

    async def serve(self, reader, writer):
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
            stack.callback(writer.close)
            upstream = None
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if expects := re.search(rb"(?i)\r\nexpect: 100-continue", head):
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    head = head.replace(expects[0], b"")
                length = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if own_reply := await self.intercept(head, body):
                    writer.write(own_reply)
                    continue
                if upstream is None:
                    replies, upstream = await asyncio.open_connection(
                        "127.0.0.1", self.upstream_port
                    )
                    stack.callback(upstream.close)
                    stack.callback(asyncio.create_task(relay(replies, writer)).cancel)
                if self.settings.unconditional:
                    head = re.sub(rb"(?i)\r\nif-none-match: \*|ifGenerationMatch=0", b"", head)
                upstream.write(head + body)

    async def intercept(self, head, body):
        line = head.partition(b"\r\n")[0].decode()
        if line.startswith("POST /proxy "):
            counts, self.counts = self.counts, collections.Counter()
            self.settings = Settings(**json.loads(body))
            return reply(200, json.dumps(counts).encode())
        if (settings := self.settings).only not in line:
            return None
        self.counts["requests"] += 1
        self.counts["with_header"] += settings.header.encode() in head
        self.waiting += 1
        self.counts["most_at_once"] = max(self.counts["most_at_once"], self.waiting)
        await asyncio.sleep(settings.delay)
        self.waiting -= 1
        is_drawn = self.random.random() < settings.refused_share
        if not is_drawn or self.counts["refused"] >= settings.most_refused:
            return None
        self.counts["refused"] += 1
        return reply(self.random.choice(settings.statuses), settings.body.encode())


def reply(status, body):
    return f"HTTP/1.1 {status} Proxy\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def relay(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()


async def main(port, upstream):
    proxy = Proxy(int(upstream.rpartition(":")[2]))
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", int(port), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
