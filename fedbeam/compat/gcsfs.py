"""The parts of gcsfs that have no public name."""

import contextlib
import inspect
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem


class GcsFileSystem(GCSFileSystem):
    """gcsfs without its retries, which start at a second and would multiply with ours."""

    _request = inspect.unwrap(GCSFileSystem._request)

    def __init__(self, connections: int, **options: Any) -> None:
        self._connections = connections
        super().__init__(**options)

    async def _set_session(self) -> aiohttp.ClientSession:
        # With a client certificate, gcsfs needs a connector of its own.
        if self._session is None and not getattr(self, "_use_client_cert", False):
            connector = aiohttp.TCPConnector(limit=self._connections)
            self.session_kwargs: dict[str, Any] = {"connector": connector, **self.session_kwargs}
        return await super()._set_session()

    @contextlib.asynccontextmanager
    async def get_object(self, bucket: str, name: str) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the reply, unread and as stored. `cat_file` reads and unpacks without a bound."""
        session = await self._set_session()
        async with session.get(
            self.url(f"{bucket}/{name}"),
            params=self._get_params({}),
            headers=self._get_headers({"Accept-Encoding": "gzip"}),
            timeout=self.requests_timeout,
            auto_decompress=False,
        ) as reply:
            yield reply
