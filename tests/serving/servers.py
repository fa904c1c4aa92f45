"""Real servers on loopback."""

import concurrent.futures
import contextlib
import pathlib
import queue
import subprocess
import threading
import time
import types
import urllib.parse

import trustme

from fedbeam.serving.serve import serve
from tests.serving.wire import POPULATION, request
from tests.support.commands import FEDBEAM
from tests.support.model_runs import floats, saved

PATIENCE = 120


@contextlib.contextmanager
def serving(run, goal, **options):
    """Yields the server's `url`, a queue of its `rounds`, and its `warnings`."""
    urls, rounds, warnings, stop = queue.Queue(), queue.Queue(), [], threading.Event()
    callbacks = {"on_ready": urls.put, "on_round": rounds.put, "on_warning": warnings.append}
    options = {"port": 0, "retry": 0.1, **callbacks, **options}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve, run, POPULATION, goal, stop=stop, **options)
        server.add_done_callback(lambda _: urls.put(None))
        try:
            url = urls.get(timeout=PATIENCE) or server.result()
            yield types.SimpleNamespace(
                url=url,
                port=int(url.rpartition(":")[2]),
                next_round=lambda: rounds.get(timeout=PATIENCE),
                warnings=warnings,
            )
        finally:
            stop.set()
        server.result()


@contextlib.contextmanager
def serve_command(run, *flags):
    """Yields a `fedbeam serve` process that may open 1,024 files, and its URL."""
    command = [FEDBEAM, "serve", run.folder, "--population", POPULATION, "--port", "0", *flags]
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *command]
    with subprocess.Popen(limited, stdout=-1, stderr=-1, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def stored(run):
    return sorted(path.read_bytes() for path in pathlib.Path(str(run.folder)).glob("uploads/*/*"))


def weights_of(value, examples=1):
    """Returns an upload for a model of two values."""
    return saved({"w": floats(value, value)}, num_examples=examples)


def put(server, client, upload, round=1, headers=None):
    path = f"/v1/rounds/{round}/uploads/{urllib.parse.quote(client, safe='')}"
    return request("PUT", server.url + path, upload, headers)


def eventually(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def certificates(folder):
    """Writes ca.pem, and cert.pem and key.pem for localhost."""
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder / "ca.pem", folder / "cert.pem", folder / "key.pem"
