"""The baseline: a V1 plan's own graph, run once for each update, in a stock TensorFlow session.

python -m benchmarks.graph_loop PLAN FOLDER THREADS runs it as a script.
"""

import gzip
import pathlib
import sys
import tempfile
from collections.abc import Callable, Sequence

import tensorflow as tf

from benchmarks.timing import on_threads
from fedbeam.protos import Plan


def graph_loop(plan: bytes, gzipped: bool = False) -> Callable[[Sequence[str]], None]:
    """Returns a function that adds up files. Its sessions are kept from call to call."""
    message = Plan.FromString(plan)
    phase = message.phase[0].server_phase
    read = phase.read_update
    with tf.Graph().as_default() as graph:
        definition = tf.compat.v1.GraphDef.FromString(message.server_graph_bytes.value)
        tf.graph_util.import_graph_def(definition, name="")
    sessions = [tf.compat.v1.Session(graph=graph) for _ in range(2)]

    def add(files: Sequence[str]) -> None:
        session = sessions.pop()
        session.run(phase.phase_init_op)
        with tempfile.NamedTemporaryFile() as plain:
            for path in files:
                if gzipped:
                    plain.seek(0)
                    plain.write(gzip.decompress(pathlib.Path(path).read_bytes()))
                    plain.truncate()
                if read.before_restore_op:
                    session.run(read.before_restore_op)
                feeds = {read.saver_def.filename_tensor_name: plain.name if gzipped else path}
                session.run(read.saver_def.restore_op_name, feeds)
                session.run(phase.aggregate_into_accumulators_op)
        sessions.append(session)

    return add


if __name__ == "__main__":
    plan, folder, threads = sys.argv[1:]
    uploads = sorted(map(str, pathlib.Path(folder).iterdir()))
    on_threads(graph_loop(pathlib.Path(plan).read_bytes()), uploads, int(threads))
