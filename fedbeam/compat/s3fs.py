"""The parts of s3fs that have no public name."""

from typing import Any

import s3fs


class S3FileSystem(s3fs.S3FileSystem):
    """s3fs without its retries, which would multiply with ours."""

    retries = 1

    def split_path(self, path: str) -> tuple[str, str, None]:
        # s3fs would read a version out of a name with `?versionId=`, and drop that part.
        bucket, _, name = path.removeprefix("s3://").partition("/")
        return bucket, name, None

    async def get_object(self, bucket: str, name: str) -> dict[str, Any]:
        """Returns the reply, whose body is unread. `cat_file` reads without a bound."""
        return await self._call_s3(
            "get_object", self.s3_additional_kwargs, self.req_kw, Bucket=bucket, Key=name
        )
