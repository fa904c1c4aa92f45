"""Google Cloud Storage, through gcsfs."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import aiohttp
from fsspec.config import apply_config
from gcsfs.retry import HttpError, NonRetryableError, validate_response
from google.auth.exceptions import DefaultCredentialsError

from fedbeam.compat.gcsfs import GcsFileSystem
from fedbeam.storage.bucket import CONNECTIONS, BucketFolder, Download

# gcsfs would wait for ever on a silent connection.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_LISTED_FIELDS = "items(name,size,generation),prefixes,nextPageToken"
_ONE_REQUEST_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class GcsFolder(BucketFolder):
    page_size: ClassVar[int] = 5000
    sign_in: ClassVar[str] = (
        "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS"
    )

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, HttpError):
            return not 400 <= int(error.code or 0) < 500 or int(error.code) in (408, 429)
        return super().is_transient(error) and not _is_denial(error)

    def remedy(self, error: Exception) -> str:
        return super().remedy(PermissionError() if _is_denial(error) else error)

    @property
    def _fs(self) -> Any:
        defaults: dict[str, Any] = {"connections": CONNECTIONS, "requests_timeout": _TIMEOUT}
        emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
        if emulated and "GOOGLE_APPLICATION_CREDENTIALS" not in os.environ:
            defaults["token"] = "anon"  # Or else gcsfs would look for a metadata server.
        given = apply_config(GcsFileSystem, dict(self.options))
        return GcsFileSystem(**{**defaults, **given, "use_listings_cache": False})

    def _has_object(self, name: str) -> bool:
        try:
            self._fs.call("GET", "b/{}/o/{}", self.bucket, name, fields="name")
        except FileNotFoundError:
            return False
        return True

    def _list_objects(self, prefix: str, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
        # gcsfs's `find` keeps all the metadata of each object, and stops at ten million.
        def page(token: str | None) -> dict[str, Any]:
            query = {"prefix": prefix, "delimiter": delimiter or None, "pageToken": token}
            shape = {"fields": _LISTED_FIELDS, "maxResults": self.page_size}
            return self._fs.call("GET", "b/{}/o", self.bucket, json_out=True, **shape, **query)

        for found in self._pages(page, "nextPageToken"):
            yield from ((name, {}) for name in found.get("prefixes") or ())
            for item in found.get("items") or ():
                size = int(item.get("size", 0))
                yield item["name"], {"size": size, "generation": item.get("generation")}

    async def _download(self, fs: Any, name: str, most: int) -> Download | None:
        async with fs.get_object(self.bucket, name) as reply:
            encoding = reply.headers.get("Content-Encoding")
            if not reply.ok:
                complaint = Download(await reply.read(), encoding).content()
                validate_response(reply.status, complaint, name)
                reply.raise_for_status()
            return await Download.collect(reply.content.iter_any(), encoding, most)

    def _create(self, path: str, data: bytes, temp_dir: str | None) -> None:
        self._fs.pipe_file(self._key(path), data, mode="create", chunksize=_ONE_REQUEST_BYTES)


def _is_denial(error: Exception) -> bool:
    if isinstance(error, HttpError):
        return error.code in (401, 403)
    forbidden = type(error) is OSError and str(error).startswith("Forbidden")
    return forbidden or isinstance(error, DefaultCredentialsError | NonRetryableError)
