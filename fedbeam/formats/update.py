"""An upload's tensors, whatever format the upload has."""

import re
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from fedbeam.checkpoints import CheckpointReader, TensorSpec
from fedbeam.checkpoints.table import crc32c
from fedbeam.compression import GZIP_MAGIC, NO_LIMIT, Buffer, gunzip, too_large
from fedbeam.errors import DataError


class Update(Protocol):
    """Named tensors. They may be views of the upload's bytes, and last only as long as those."""

    checksum: int
    """32 bits that tell whether the upload changed."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]: ...

    def tensor(self, name: str) -> np.ndarray: ...

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns tensors of one dtype, end to end in one vector."""


def open_upload(
    stored: Buffer, limit: int = NO_LIMIT, checkpoints: CheckpointReader | None = None
) -> Update:
    """Returns the update in an upload. Any gzip comes off, and the content picks the format.

    Args:
        stored: The upload's bytes, which nobody vouches for.
        limit: The most bytes that it may have, before or after it is decompressed.
        checkpoints: A reader that has seen similar uploads, and so opens this one faster.

    Raises:
        DataError: The upload cannot be read. The message is the reason.
    """
    if len(stored) > limit:
        raise too_large(limit)
    content = gunzip(stored, limit) if stored[:2] == GZIP_MAGIC else stored
    try:
        update = (checkpoints or CheckpointReader()).open(content, limit)
    except DataError as error:
        raise _name_other_format(content) or error from None
    if content is not stored:
        update.checksum = crc32c(stored)
    return update


def _name_other_format(content: Buffer) -> DataError | None:
    unread = "a format that fedbeam does not read yet"
    if not content:
        return DataError("empty file")
    if content[:4] == b"FCv1":
        return DataError(f"an FCv1 analytics report, {unread}")
    if re.match(rb"\s*\{", content) and re.search(rb'"encryptedPayload"', content):
        return DataError(f"an encrypted upload (encryptedPayload), {unread}")
    return None
