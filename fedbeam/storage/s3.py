"""Amazon S3 and its likes, through s3fs."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError
from fsspec.config import apply_config

from fedbeam.compat.s3fs import S3FileSystem
from fedbeam.storage.bucket import CONNECTIONS, BucketFolder, Download

# botocore's defaults are ten connections, and retries that would multiply with ours.
_CONFIG = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
_CHUNK_BYTES = 1 << 20
_UNSIGNED = (NoCredentialsError, PartialCredentialsError)


@dataclasses.dataclass(frozen=True)
class S3Folder(BucketFolder):
    page_size: ClassVar[int] = 1000
    sign_in: ClassVar[str] = "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"

    def is_transient(self, error: Exception) -> bool:
        return super().is_transient(error) and not isinstance(
            error, (*_UNSIGNED, ParamValidationError)
        )

    def remedy(self, error: Exception) -> str:
        return super().remedy(PermissionError() if isinstance(error, _UNSIGNED) else error)

    @property
    def _fs(self) -> Any:
        given = apply_config(S3FileSystem, dict(self.options))
        config = {**_CONFIG, **given.get("config_kwargs", {})}
        return S3FileSystem(**{**given, "config_kwargs": config, "use_listings_cache": False})

    def _has_object(self, name: str) -> bool:
        try:
            self._call("head_object", Key=name)
        except FileNotFoundError:
            return False
        return True

    def _list_objects(self, prefix: str, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
        def page(token: str | None) -> dict[str, Any]:
            query = {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
            given = {key: value for key, value in query.items() if value}
            return self._call("list_objects_v2", MaxKeys=self.page_size, **given)

        for found in self._pages(page, "NextContinuationToken"):
            yield from ((item["Prefix"], {}) for item in found.get("CommonPrefixes", ()))
            for item in found.get("Contents", ()):
                yield item["Key"], {"size": item["Size"], "ETag": item.get("ETag")}

    async def _download(self, fs: Any, name: str, most: int) -> Download | None:
        reply = await fs.get_object(self.bucket, name)
        try:
            chunks = reply["Body"].iter_chunks(_CHUNK_BYTES)
            return await Download.collect(chunks, reply.get("ContentEncoding"), most)
        finally:
            reply["Body"].close()

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        fs = self._fs
        return fs.call_s3(method, fs.req_kw, Bucket=self.bucket, **arguments)
