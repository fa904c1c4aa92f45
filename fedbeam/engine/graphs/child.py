"""Runs one call of a graph in a process of its own, so that all its memory comes back.

Where oneDNN is on, TensorFlow keeps every byte that it has ever used, and a library cannot turn
that off in its caller's process. For a large model, that would double the peak memory of a round.
"""

import os
import pathlib
import pickle
import subprocess
import sys
from typing import Any

import numpy as np

from fedbeam.protos.graphs_pb2 import GraphDef

# oneDNN stays on, as the commit records it.
_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}


def run_in_child(
    definition: GraphDef, onednn: bool, folder: str, *call: Any
) -> list[np.ndarray] | None:
    """Returns what `GraphSession.run` gives for the call. `folder` is private and on disk.

    The result is None if the child fails, as it does if the graph needs ops that only this process
    has loaded. Running the call here then gives the result, or the real error.
    """
    reply = pathlib.Path(folder, "reply")
    try:
        subprocess.run(
            [sys.executable, "-P", "-m", __name__, reply],
            input=pickle.dumps((definition.SerializeToString(), onednn, call)),
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.DEVNULL,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return pickle.loads(reply.read_bytes())


if __name__ == "__main__":
    from fedbeam.engine.graphs.runtime import GraphSession

    serialized, use_onednn, arguments = pickle.load(sys.stdin.buffer)
    session = GraphSession(GraphDef.FromString(serialized), onednn=use_onednn)
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(session.run(*arguments)))
