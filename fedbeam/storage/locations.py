"""Turns what a user types into a folder or a file's bytes."""

import os
from collections.abc import Mapping
from typing import Any

import fsspec

from fedbeam.compat.fsspec import options_in_url
from fedbeam.errors import UsageError
from fedbeam.storage.folder import Folder
from fedbeam.storage.local import LocalFolder

Location = str | os.PathLike[str] | Folder
"""A local path, or any URL that fsspec opens."""

StorageOptions = Mapping[str, Any] | None
"""Arguments for fsspec's file system, such as credentials."""


def open_folder(
    location: Location, options: StorageOptions = None, *, private: str | None = None
) -> Folder:
    """Touches no storage. On local disk, files below the path `private` are for their owner."""
    if isinstance(location, Folder):
        options, location = options or location.options, location.url
    url = os.fspath(location)
    if not url:
        raise UsageError("A path is empty. Give a local path or a URL such as gs://bucket/task.")
    protocol, path = fsspec.core.split_protocol(url)
    if protocol in (None, "file", "local"):
        root = os.path.realpath(os.path.expanduser(path))
        return LocalFolder(root, options or {}, private and f"{root}/{private}")
    try:
        backend = fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        remedy = " Install fedbeam with its [s3] extra." if protocol in ("s3", "s3a") else ""
        raise UsageError(f"Cannot open {protocol}:// URLs: {error}.{remedy}") from None
    protocol = {"gcs": "gs", "s3a": "s3"}.get(protocol, protocol)
    if kind := _bucket_folder(backend):
        if not path.strip("/"):
            raise UsageError(f"{url} names no bucket. Give a URL such as {protocol}://bucket/task.")
        return kind(f"{protocol}://{path.strip('/')}", options or {})
    # A URL may hold a password, and one folder should have one name however it was spelt.
    options = {**options_in_url(backend, url), **(options or {})}
    return Folder(f"{protocol}://{fsspec.core.strip_protocol(url).rstrip('/')}", options)


def with_options(location: Location | None, options: StorageOptions) -> Location | None:
    """Returns a URL with its options. A local path stays as it is, so its links may change."""
    return open_folder(location, options) if location and "://" in str(location) else location


def read_file(location: Location, options: StorageOptions = None) -> bytes:
    return open_folder(location, options).read("")


def _bucket_folder(backend: type) -> type[Folder] | None:
    """Each is imported only when it is needed: one is slow, and the other an extra."""
    library = backend.__module__.partition(".")[0]
    if library == "gcsfs":
        from fedbeam.storage.gcs import GcsFolder

        return GcsFolder
    if library == "s3fs":
        from fedbeam.storage.s3 import S3Folder

        return S3Folder
    return None
