"""Real servers on loopback."""

import concurrent.futures
import contextlib
import queue
import threading
import time
import types

import trustme

from fedbeam.serving.serve import serve
from tests.serving.wire import POPULATION

PATIENCE = 120


@contextlib.contextmanager
def serving(run, goal, **options):
    """Yields the server's `url`, a queue of its `rounds`, and its `warnings`."""
    urls, rounds, warnings, stop = queue.Queue(), queue.Queue(), [], threading.Event()
    callbacks = {"on_ready": urls.put, "on_round": rounds.put, "on_warning": warnings.append}
    options = {"port": 0, "retry_seconds": 0.1, **callbacks, **options}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve, run, POPULATION, goal, stop=stop, **options)
        server.add_done_callback(lambda _: urls.put(None))
        try:
            url = urls.get(timeout=PATIENCE) or server.result()
            yield types.SimpleNamespace(
                url=url, next_round=lambda: rounds.get(timeout=PATIENCE), warnings=warnings
            )
        finally:
            stop.set()
        server.result()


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
