"""An upload's tensors, whatever format the upload has."""

import functools
import re
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from fedbeam.checkpoints import CheckpointReader, TensorSpec, table
from fedbeam.compression import GZIP_MAGIC, NO_LIMIT, Buffer, gunzip, too_large
from fedbeam.errors import DataError
from fedbeam.formats import fcv1
from fedbeam.formats.safetensors import SafetensorsReader, is_safetensors


class Update(Protocol):
    """Named tensors. They may be views of the upload's bytes, and last only as long as those."""

    checksum: int
    """32 bits that tell whether the upload changed."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]: ...

    def tensor(self, name: str) -> np.ndarray: ...

    def flat(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns tensors of one dtype, end to end in one vector."""


class UploadReader:
    """Opens untrusted uploads. Keep one for many files, on one thread.

    Args:
        tensors: About how many tensors each should hold, or 0 if that is unknown.
        limit: The most bytes that one may have, before or after it is decompressed.
        columns: If uploads may be CSV or Parquet, the columns to read, or {} for all.
    """

    def __init__(
        self,
        tensors: int = 0,
        limit: int = NO_LIMIT,
        columns: Mapping[str, TensorSpec] | None = None,
    ) -> None:
        self._tensors, self._limit, self._columns = tensors, limit, columns
        self._checkpoints = CheckpointReader(tensors)

    # These are made on first use, so that a round of checkpoints runs none of their code.
    @functools.cached_property
    def _safetensors(self) -> SafetensorsReader:
        return SafetensorsReader(self._tensors)

    @functools.cached_property
    def _reports(self) -> fcv1.ReportReader:
        return fcv1.ReportReader()

    def open(self, stored: Buffer | DataError) -> Update:
        """Returns an upload's update. Any gzip comes off, and then the content picks the format.

        Raises:
            DataError: The upload is unusable, or `stored` is the error from reading it.
        """
        if isinstance(stored, DataError):
            raise stored
        if len(stored) > self._limit:
            raise too_large(self._limit)
        is_gzipped = stored[:2] == GZIP_MAGIC and not is_safetensors(stored)
        content = gunzip(stored, self._limit) if is_gzipped else stored
        update: Update
        try:
            if content[:4] == fcv1.MAGIC:
                update = self._reports.open(content)
            elif not table.is_checkpoint(content) and is_safetensors(content):
                update = self._safetensors.open(content, checksum=not is_gzipped)
            elif self._columns is None or table.is_checkpoint(content):
                update = self._checkpoints.open(content, self._limit)
            else:
                from fedbeam.formats.tables import open_table  # It imports Arrow.

                update = open_table(content, self._columns or None, self._limit)
        except DataError as error:
            raise _name_other_format(content) or error from None
        if is_gzipped:
            update.checksum = table.crc32c(stored)
        return update


def open_upload(stored: Buffer, limit: int = NO_LIMIT) -> Update:
    """Returns the update in one upload, as `UploadReader.open` does."""
    return UploadReader(limit=limit).open(stored)


def read_tensors(stored: Buffer, limit: int = NO_LIMIT) -> dict[str, np.ndarray]:
    """Returns every tensor of a file in any of these formats."""
    update = open_upload(stored, limit)
    return {name: update.tensor(name) for name in update.specs}


def is_pickle(content: Buffer) -> bool:
    """Whether a file is a pickle, bare or in the zip archive that `torch.save` writes."""
    if content[:4] == b"PK\x03\x04":
        return b".pkl" in bytes(content[:1024])
    return bool(re.match(rb"\x80[\x02-\x05]", content[:2])) and not is_safetensors(content)


def _name_other_format(content: Buffer) -> DataError | None:
    """Returns a better reason for rejection, if the file is of a kind that is never read."""
    if not content:
        return DataError("empty file")
    if is_pickle(content):
        return DataError("a pickle, which is never loaded. Use safetensors.torch.save_file")
    if re.match(rb"\s*\{", content) and re.search(rb'"encryptedPayload"', content):
        return DataError(
            "an encrypted upload (encryptedPayload), a format that fedbeam does not read yet"
        )
    return None
