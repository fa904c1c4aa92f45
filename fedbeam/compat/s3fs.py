"""The parts of s3fs that have no public name."""

import re
from typing import Any

import s3fs

_DATE = re.compile(rb"<LastModified>[^<]*</LastModified>")


class S3FileSystem(s3fs.S3FileSystem):
    """s3fs without its retries, which would multiply with ours."""

    retries = 1

    def split_path(self, path: str) -> tuple[str, str, None]:
        # s3fs would read a version out of a name with `?versionId=`, and drop that part.
        bucket, _, name = path.removeprefix("s3://").partition("/")
        return bucket, name, None

    async def get_s3(self, bucket: str | None = None) -> Any:
        client = await super().get_s3(bucket)
        client.meta.events.register("before-parse.s3.ListObjectsV2", _drop_dates, "fedbeam")
        return client

    async def get_object(self, bucket: str, name: str) -> dict[str, Any]:
        """Returns the reply, whose body is unread. `cat_file` reads without a bound."""
        return await self._call_s3(
            "get_object", self.s3_additional_kwargs, self.req_kw, Bucket=bucket, Key=name
        )


def _drop_dates(response_dict: dict[str, Any], **_: Any) -> None:
    """Takes the dates out of a listing: parsing them is three quarters of its time."""
    response_dict["body"] = _DATE.sub(b"", response_dict["body"])
