"""The folder in which a session's graph reads and writes its files."""

import contextlib
import pathlib
import secrets
import shutil
import tempfile

import tensorflow as tf

from fedbeam.errors import StorageError


class MemoryFiles:
    """These leave nothing behind after a kill, but TensorFlow holds each several times over."""

    def __init__(self) -> None:
        self.folder = f"ram://fedbeam-{secrets.token_hex(8)}"
        self._names: set[str] = set()

    def path(self, name: str, content: bytes | None = None) -> str:
        """Where the graph finds the file `name`, which is written first if it has content."""
        self._names.add(name)
        if content is not None:
            self.delete(name)  # Writing to a file in memory appends.
            self._write(f"{self.folder}/{name}", content)
        return f"{self.folder}/{name}"

    def take(self, name: str) -> bytes | None:
        """Reads and deletes a file, if the graph wrote it."""
        if not tf.io.gfile.exists(path := self.path(name)):
            return None
        content = self._read(path)
        self.delete(name)
        return content

    def delete(self, name: str) -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(f"{self.folder}/{name}")

    def clear(self) -> None:
        while self._names:
            self.delete(self._names.pop())

    def _write(self, path: str, content: bytes) -> None:
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(content)

    def _read(self, path: str) -> bytes:
        with tf.io.gfile.GFile(path, "rb") as file:
            return file.read()


class DiskFiles(MemoryFiles):
    """For large models, in a temporary folder that only its owner can read. Clearing ends it."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = tempfile.mkdtemp(prefix="fedbeam-")

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, path: str, content: bytes) -> None:
        try:
            pathlib.Path(path).write_bytes(content)
        except OSError as error:
            raise StorageError(
                f"Cannot write {path}: {error.strerror}. Set TMPDIR to a folder with room for "
                "three times the model."
            ) from None

    def _read(self, path: str) -> bytes:
        return pathlib.Path(path).read_bytes()
