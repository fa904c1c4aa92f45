"""Model runs whose clients write their files with the safetensors library, as real ones do."""

import numpy as np
import safetensors.numpy

import fedbeam
from fedbeam.storage import open_folder


def saved(tensors, **metadata):
    """Returns the file that a client would write."""
    arrays = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    return safetensors.numpy.save(arrays, {name: str(text) for name, text in metadata.items()})


def floats(*values):
    return np.array(values, np.float32)


class ModelRun:
    """A new run, in any storage."""

    def __init__(self, location, model, min_clients=1, **settings):
        self.folder, self.open_round = open_folder(location), 1
        fedbeam.init_run(self.folder, model=model, min_clients=min_clients, **settings)

    def __str__(self):
        return str(self.folder)

    def upload(self, client, content, examples=1, **metadata):
        """Stores tensors, or a file as it is. `examples=None` leaves that entry out."""
        if isinstance(content, dict):
            content = saved(
                content, **metadata, **({} if examples is None else {"num_examples": examples})
            )
        self.folder.write(
            f"uploads/{self.open_round:06d}/{client}.safetensors", content, durable=False
        )

    def upload_all(self, uploads):
        for number, tensors in enumerate(uploads):
            self.upload(f"c{number:04d}", tensors)

    def round(self, **arguments):
        result = fedbeam.run_round(self.folder, **arguments)
        self.open_round += 1
        return result

    @property
    def weights(self):
        return fedbeam.load_weights(self.folder)

    def savepoint(self, round=1):
        return self.folder.read(f"rounds/{round:06d}/savepoint.safetensors")
