"""TensorFlow's single-file checkpoint format, read and written without TensorFlow."""

from fedbeam.checkpoints.reader import Checkpoint, CheckpointReader, decode
from fedbeam.checkpoints.tensors import Tensors, TensorSpec
from fedbeam.checkpoints.writer import encode

__all__ = ["Checkpoint", "CheckpointReader", "TensorSpec", "Tensors", "decode", "encode"]
