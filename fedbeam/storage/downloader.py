"""Downloads many objects through obstore, which takes a half to an eighth of fsspec's CPU.

gcsfs and s3fs still work out the address and the credentials, and are asked for any object that
obstore fails to get. So they alone decide what a failure means.
"""

import concurrent.futures
import dataclasses
import os
import threading
import urllib.parse
import urllib.request
from typing import Any

from fedbeam.compression import NO_LIMIT, gunzip
from fedbeam.errors import DataError, TooLargeError

# Some systems allow a process only 256 open files.
CONNECTIONS = 192

_FREE_FAILURES = 3
_first_user: dict[str, int] = {}


def works_here() -> bool:
    """Whether this process may use obstore. A fork lacks its threads, and would wait for ever."""
    return _first_user.setdefault("process", os.getpid()) == os.getpid()


@dataclasses.dataclass(frozen=True)
class Download:
    """An object as it is stored."""

    data: bytes | memoryview
    encoding: str | None

    def content(self, limit: int = NO_LIMIT) -> bytes | memoryview:
        """Undoes `Content-Encoding: gzip`. Raises `TooLargeError` past `limit` bytes."""
        if (self.encoding or "").lower() != "gzip":
            return self.data
        try:
            return memoryview(gunzip(self.data, limit, layers=1))
        except TooLargeError:
            raise
        except DataError:  # A device chose that label. Its bytes are for the reader to judge.
            return self.data


class NotDownloaded(Exception):
    """Ask fsspec for this object."""


class Downloader:
    """An obstore client of one bucket, and threads to wait on it.

    Args:
        kind: The name of obstore's class for the service.
        bucket: The bucket's name.
        url: Where the service is.
        settings: The arguments for that class, with credentials that it need not look for.
    """

    def __init__(self, kind: str, bucket: str, url: str, **settings: Any) -> None:
        import obstore.store

        address = urllib.parse.urlsplit(url)
        is_proxied = {address.scheme, "all"} & urllib.request.getproxies().keys()
        if is_proxied and not urllib.request.proxy_bypass(address.netloc):
            raise NotDownloaded  # The libraries differ on which proxies they use.
        client = {"allow_http": address.scheme == "http", "timeout": "1day", "read_timeout": "60s"}
        # Only naming a proxy keeps it from the environment's. Its NO_PROXY is not Python's.
        client |= {"proxy_url": url, "proxy_excludes": address.hostname}
        client |= settings.pop("client_options", {})
        self._store = getattr(obstore.store, kind)(
            bucket, client_options=client, retry_config={"max_retries": 0}, **settings
        )
        self.threads = concurrent.futures.ThreadPoolExecutor(CONNECTIONS, "fedbeam-download")
        self._credit, self._first = _FREE_FAILURES, threading.Lock()

    def get(self, name: str, most: int, part: tuple[int, int] | None = None) -> Download | None:
        """Returns an object, or its `part` from a start to a stop; `None` if over `most` bytes."""
        # Until it has shown that it works here, one request is made at a time.
        with self._first:
            if self._credit <= _FREE_FAILURES:
                return self._get(name, most, part)
        return self._get(name, most, part)

    def _get(self, name: str, most: int, part: tuple[int, int] | None) -> Download | None:
        if self._credit <= 0:  # It fails more often than not, so asking only wastes requests.
            raise NotDownloaded
        try:
            reply = self._store.get(name, options={"range": part} if part else None)
            if reply.meta["path"] != name:  # It drops a slash at either end.
                raise NotDownloaded
            self._credit += 1
            if reply.meta["size"] > most:
                return None
            encoding = reply.attributes.get("Content-Encoding")
            return Download(memoryview(reply.bytes()), encoding)
        except Exception:
            self._credit -= 1
            raise NotDownloaded from None
