"""A stand-in for Dataflow's endpoint, and for a worker that runs what was staged."""

import contextlib
import http.server
import json
import subprocess
import sys
import threading

# The worker must not import the tests, which a real one does not have.
_WORKER = """
import sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2 as api
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

pipeline = api.Pipeline.FromString(open(sys.argv[1], "rb").read())
for environment in pipeline.components.environments.values():
    environment.CopyFrom(api.Environment(urn=python_urns.EMBEDDED_PYTHON))
FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([])).wait_until_finish()
import fedbeam
print(fedbeam.__file__)
"""


def run_staged(staging, python=sys.executable):
    """Runs the staged pipeline in a new process. Returns where that found fedbeam."""
    command = [python, "-I", "-c", _WORKER, staging / "pipeline.pb"]
    done = subprocess.run(command, cwd=staging, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class FakeDataflow(http.server.ThreadingHTTPServer):
    """A job is pending until it is asked about. Then `work` is called, and it ends as `outcome`."""

    def __init__(self, staging):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.staging, self.requests = staging, []
        self.outcome, self.work, self.errors, self.refusal = "DONE", lambda: None, [], None

    @property
    def flags(self):
        return [
            "--runner=DataflowRunner",
            "--project=some-project",
            "--region=us-central1",
            "--no_auth",
            f"--dataflow_endpoint=http://localhost:{self.server_port}",
            f"--temp_location={self.staging}",
        ]

    @property
    def job(self):
        (request,) = self.requests
        return json.loads(request)


@contextlib.contextmanager
def fake_dataflow(staging):
    staging.mkdir()
    with FakeDataflow(staging) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.refusal:
            self._answer({"error": {"code": 403, "message": self.server.refusal}}, 403)
        else:
            self._answer_state("PENDING")

    def do_GET(self):
        if "/messages" in self.path:
            self._answer({"jobMessages": [{"messageText": text} for text in self.server.errors]})
        else:
            self.server.work()
            self._answer_state(self.server.outcome)

    def log_message(self, *_):
        pass

    def _answer_state(self, state):
        place = {"projectId": "some-project", "location": "us-central1"}
        self._answer({"id": "job-1", **place, "currentState": f"JOB_STATE_{state}"})

    def _answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
