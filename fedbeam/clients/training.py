"""A device's examples, and the upload that a plan makes of them."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fedbeam import checkpoints
from fedbeam.errors import DataError, UsageError
from fedbeam.formats.tfrecord import read_records
from fedbeam.storage import Location, read_file

if TYPE_CHECKING:
    from fedbeam.clients.graphs.runner import SliceSource

EVERY_COLLECTION = ""

_V1_SIDE_CHANNEL = "sidechannel_"


class Trainer:
    """Reads the files when it is made, so that a mistake shows before a server is asked."""

    def __init__(self, data: Location | Mapping[str, Location]) -> None:
        files = data if isinstance(data, Mapping) else {EVERY_COLLECTION: data}
        self._examples = {uri: _read(file) for uri, file in files.items()}
        from fedbeam.clients.graphs.runner import ClientRunner  # Loads TensorFlow.

        # A program may alternate between a few plans.
        self._runner = functools.lru_cache(maxsize=4)(ClientRunner)

    def train(self, plan: bytes, client_init: bytes, slices: "SliceSource") -> bytes:
        update = self._runner(plan).run(self._collection, client_init or None, slices)
        # A device is not told the server's phase, but only V1 keeps the ":0" of a secure tensor.
        secure = {
            name if name.startswith(_V1_SIDE_CHANNEL) else name.removesuffix(":0"): tensor
            for name, tensor in update.secure.items()
        }
        return checkpoints.encode({**update.plain, **secure})

    def _collection(self, uri: str) -> Sequence[bytes]:
        examples = self._examples.get(uri, self._examples.get(EVERY_COLLECTION))
        if examples is None:
            raise UsageError(
                f"The plan reads the collection {uri}, but this device has only "
                f"{', '.join(self._examples)}. Add --data {uri}=FILE."
            )
        return examples


def _read(file: Location) -> list[bytes]:
    try:
        return read_records(read_file(file))
    except DataError as error:
        raise DataError(
            f"Cannot read examples from {file}: {error}. Give a whole TFRecord file of tf.Examples."
        ) from None
