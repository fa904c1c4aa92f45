"""Google Cloud Storage, through gcsfs."""

import dataclasses
import os
import re
from typing import Any, ClassVar

import aiohttp
from fsspec.config import apply_config
from gcsfs.retry import HttpError, NonRetryableError, validate_response
from google.auth.exceptions import DefaultCredentialsError

from fedbeam.compat.gcsfs import GcsFileSystem
from fedbeam.errors import UnreadableError
from fedbeam.storage.bucket import BucketFolder, Page, collect
from fedbeam.storage.downloader import CONNECTIONS, Download, Downloader
from fedbeam.storage.folder import retried
from fedbeam.storage.listing import Entry

# gcsfs would wait for ever on a silent connection.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_CUSTOMER_KEY = re.compile(rb"EncryptedWithCustomerEncryptionKey|customer-supplied", re.IGNORECASE)
_ONE_REQUEST_BYTES = 2**31
_PLAIN_OPTIONS = {"endpoint_url", "project", "token"}


@dataclasses.dataclass(frozen=True)
class GcsFolder(BucketFolder):
    page_size: ClassVar[int] = 5000
    start_parameter: ClassVar[str] = "startOffset"
    sign_in: ClassVar[str] = (
        "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS"
    )
    variables: ClassVar[tuple[str, ...]] = ("GOOGLE_", "STORAGE_EMULATOR_HOST")

    def is_transient(self, error: Exception) -> bool:
        if _status(error) == 401:  # gcsfs reports so a token that it failed to refresh, too.
            return "Anonymous caller" not in str(error)
        if _status(error):
            return not 400 <= _status(error) < 500 or _status(error) in (408, 429)
        return super().is_transient(error) and not _is_denial(error)

    def remedy(self, error: Exception) -> str:
        if _status(error) == 401 and self.is_transient(error):
            return (
                "Google took no token, or gave none. Check the connection and the clock, then run "
                f"the command again. If your credentials have expired, {self.sign_in}."
            )
        return super().remedy(PermissionError() if _is_denial(error) else error)

    @property
    def _fs(self) -> Any:
        defaults: dict[str, Any] = {"connections": CONNECTIONS, "requests_timeout": _TIMEOUT}
        emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
        if emulated and "GOOGLE_APPLICATION_CREDENTIALS" not in os.environ:
            defaults["token"] = "anon"  # Or else gcsfs would look for a metadata server.
        given = apply_config(GcsFileSystem, dict(self.options))
        return GcsFileSystem(**{**defaults, **given, "use_listings_cache": False})

    def _make_downloader(self, fs: Any) -> Downloader | None:
        if apply_config(GcsFileSystem, dict(self.options)).keys() - _PLAIN_OPTIONS:
            return None
        fs.credentials.maybe_refresh()
        url, signed_in = fs.base.removesuffix("/storage/v1/"), fs.credentials.credentials
        settings = {"bearer_token": signed_in.token} if signed_in else {"skip_signature": True}
        # Otherwise GCS would unpack a gzip, without a bound.
        as_stored = {"default_headers": {"Accept-Encoding": "gzip"}}
        return Downloader(
            "GCSStore", self.bucket, url, base_url=url, client_options=as_stored, **settings
        )

    def _has_object(self, name: str) -> bool:
        try:
            self._fs.call("GET", "b/{}/o/{}", self.bucket, name, fields="name")
        except FileNotFoundError:
            return False
        return True

    def _list_page(self, prefix: str, delimiter: str, token: Any) -> Page:
        # gcsfs's `find` keeps all the metadata of each object, and stops at ten million.
        versions = {"versions": "true"} if self.old_versions else {}
        fields = "name,size,generation,timeDeleted"
        token = token or {}
        found = self._list(fields, prefix, delimiter=delimiter or None, **versions, **token)
        entries: list[Entry] = [(name, {}) for name in found.get("prefixes") or ()]
        for item in found.get("items") or ():
            info = {"size": int(item.get("size", 0)), "version": item.get("generation")}
            if self.old_versions:
                info["is_live"] = not item.get("timeDeleted")
            entries.append((item["name"], info))
        more = found.get("nextPageToken")
        return entries, more and token | {"pageToken": more}

    def _list(self, fields: str, prefix: str, **query: Any) -> dict[str, Any]:
        query |= {"prefix": prefix, "maxResults": self.page_size}
        fields = f"items({fields}),prefixes,nextPageToken"
        return self._fs.call("GET", "b/{}/o", self.bucket, json_out=True, fields=fields, **query)

    def _delete_version(self, name: str, version: str) -> None:
        self._fs.call("DELETE", "b/{}/o/{}", self.bucket, name, generation=version)

    def _is_refusal(self, error: Exception) -> bool:
        return _is_forbidden(error)

    @retried
    def _soft_deleted_until(self, path: str) -> list[str]:
        ends, token = set(), None
        while True:
            try:
                found = self._list(
                    "hardDeleteTime", f"{self._name(path)}/", pageToken=token, softDeleted="true"
                )
            except (HttpError, ValueError) as error:
                if isinstance(error, ValueError) or _status(error) == 400:
                    return []  # The bucket has no soft delete.
                raise
            ends |= {item.get("hardDeleteTime") for item in found.get("items") or ()}
            token = found.get("nextPageToken")
            if not token:
                return [f"{end[:19]}Z" for end in ends if end]

    async def _download(self, fs: Any, name: str, most: int) -> Download | None:
        async with fs.get_object(self.bucket, name) as reply:
            encoding = reply.headers.get("Content-Encoding")
            if not reply.ok:
                complaint = bytes(Download(await reply.read(), encoding).content())
                if reply.status == 400 and _CUSTOMER_KEY.search(complaint):
                    raise UnreadableError("unreadable: encrypted with a key of its writer's")
                validate_response(reply.status, complaint, name)
                reply.raise_for_status()
            return await collect(reply.content.iter_any(), encoding, most)

    def _create(self, path: str, data: bytes, temp_dir: str | None) -> None:
        self._fs.pipe_file(self._key(path), data, mode="create", chunksize=_ONE_REQUEST_BYTES)


def _status(error: Exception) -> int:
    return int(error.code or 0) if isinstance(error, HttpError) else 0


def _is_forbidden(error: Exception) -> bool:
    return _status(error) == 403 or (type(error) is OSError and str(error).startswith("Forbidden"))


def _is_denial(error: Exception) -> bool:
    has_no_credentials = isinstance(error, DefaultCredentialsError | NonRetryableError)
    return has_no_credentials or _is_forbidden(error) or _status(error) == 401
