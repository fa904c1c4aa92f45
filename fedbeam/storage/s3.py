"""Amazon S3 and its likes, through s3fs."""

import dataclasses
import datetime
import os
import re
from typing import Any, ClassVar

from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError
from fsspec.asyn import sync
from fsspec.config import apply_config

from fedbeam.compat.s3fs import S3FileSystem
from fedbeam.errors import UnreadableError
from fedbeam.storage.bucket import BucketFolder, Page, collect
from fedbeam.storage.downloader import CONNECTIONS, Download, Downloader
from fedbeam.storage.folder import retried
from fedbeam.storage.listing import Entry

# botocore's defaults are ten connections, and retries that would multiply with ours.
_CONFIG = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
_CHUNK_BYTES = 1 << 20
_UNSIGNED = (NoCredentialsError, PartialCredentialsError)
_PLAIN_OPTIONS = {"anon", "endpoint_url", "key", "secret", "token", "profile"}
_PLAIN_CLIENT_OPTIONS = {"endpoint_url", "region_name"}
_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")


@dataclasses.dataclass(frozen=True)
class S3Folder(BucketFolder):
    page_size: ClassVar[int] = 1000
    start_parameter: ClassVar[str] = "StartAfter"
    sign_in: ClassVar[str] = "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    variables: ClassVar[tuple[str, ...]] = ("AWS_",)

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

    def _make_downloader(self, fs: Any) -> Downloader | None:
        given = apply_config(S3FileSystem, dict(self.options))
        for_client = given.pop("client_kwargs", None) or {}
        if given.keys() - _PLAIN_OPTIONS or for_client.keys() - _PLAIN_CLIENT_OPTIONS:
            return None
        url, region = fs.s3.meta.endpoint_url, fs.s3.meta.region_name
        if _AMAZON.fullmatch(url):  # obstore follows no redirect to the bucket's region.
            headers = self._call("head_bucket")["ResponseMetadata"]["HTTPHeaders"]
            region = headers["x-amz-bucket-region"]
            url = f"https://s3.{region}.amazonaws.com"
        # It fills in from the environment whatever it is not told, so it is told the whole address.
        settings: dict[str, Any] = {"aws_endpoint_url_s3": url, "region": region or "us-east-1"}
        settings |= {"virtual_hosted_style_request": False, "s3_express": False}
        if fs.anon:
            return Downloader("S3Store", self.bucket, url, **settings, skip_signature=True)
        secrets = (fs.key, fs.secret, fs.token)
        if not fs.key:
            found = sync(fs.loop, fs.session.get_credentials)
            secrets = sync(fs.loop, found.get_frozen_credentials)[:3]
        if not secrets[2] and {"AWS_SESSION_TOKEN", "AWS_TOKEN"} & os.environ.keys():
            return None  # It would send that token, which is for other keys.
        names = ("access_key_id", "secret_access_key", "session_token")
        settings |= {name: text for name, text in zip(names, secrets, strict=True) if text}
        return Downloader("S3Store", self.bucket, url, **settings)

    def _has_object(self, name: str) -> bool:
        try:
            self._call("head_object", Key=name)
        except FileNotFoundError:
            return False
        return True

    def _create(self, path: str, data: bytes, temp_dir: str | None) -> None:
        # s3fs knows a failed condition only in Amazon's own words.
        try:
            self._call("put_object", Key=self._name(path), Body=data, IfNoneMatch="*")
        except OSError as error:
            if _code(error) in ("PreconditionFailed", "412"):
                raise FileExistsError(path) from None
            raise

    def _list_page(self, prefix: str, delimiter: str, token: Any) -> Page:
        query = {"Prefix": prefix, "Delimiter": delimiter, **(token or {})}
        given = {key: value for key, value in query.items() if value}
        method = "list_object_versions" if self.old_versions else "list_objects_v2"
        found = self._call(method, MaxKeys=self.page_size, **given)
        entries: list[Entry] = [(item["Prefix"], {}) for item in found.get("CommonPrefixes", ())]
        for item in found.get("Contents", ()):
            entries.append((item["Key"], {"size": item["Size"], "ETag": item.get("ETag")}))
        for item in found.get("Versions", ()):
            info = {"size": item["Size"], "version": item["VersionId"], "is_live": item["IsLatest"]}
            entries.append((item["Key"], info))
        for item in found.get("DeleteMarkers", ()):
            entries.append((item["Key"], {"version": item["VersionId"], "is_live": False}))
        marks = ("ContinuationToken", "KeyMarker", "VersionIdMarker")
        token = {mark: found[f"Next{mark}"] for mark in marks if found.get(f"Next{mark}")}
        return entries, token if found.get("IsTruncated", True) else None

    def _delete_version(self, name: str, version: str) -> None:
        self._call("delete_object", Key=name, VersionId=version)

    def _is_refusal(self, error: Exception) -> bool:
        # MinIO calls it an invalid request to delete a locked version.
        return _code(error) in ("AccessDenied", "NotImplemented", "InvalidRequest")

    @retried
    def _locked_until(self, path: str, info: dict[str, Any]) -> str | None:
        try:
            found = self._call("head_object", Key=self._name(path), VersionId=info["version"])
        except (PermissionError, FileNotFoundError):
            return None
        end = found.get("ObjectLockRetainUntilDate")
        return end and f"{end.astimezone(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"

    async def _download(self, fs: Any, name: str, most: int) -> Download | None:
        try:
            reply = await fs.get_object(self.bucket, name)
        except OSError as error:
            if _code(error) == "InvalidObjectState":
                raise UnreadableError("unreadable: archived") from None
            is_invalid = _code(error) in ("InvalidRequest", "InvalidArgument")
            if is_invalid and "encryption" in str(error).lower():
                raise UnreadableError("unreadable: encrypted with a key of its writer's") from None
            raise
        try:
            chunks = reply["Body"].iter_chunks(_CHUNK_BYTES)
            return await collect(chunks, reply.get("ContentEncoding"), most)
        finally:
            reply["Body"].close()

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        fs = self._fs
        return fs.call_s3(method, fs.req_kw, Bucket=self.bucket, **arguments)


def _code(error: Exception) -> str:
    """Returns the store's own name for an error that s3fs has translated."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", "")
