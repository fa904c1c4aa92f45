"""What a long-running driver tells its monitoring: Prometheus metrics, and a health check.

Every label comes from a fixed list, so no client's name or text can reach a metric.
"""

import contextlib
import http.server
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

from fedbeam.errors import JobError, ListenError, NotReadyError, StorageError, UsageError
from fedbeam.runs.history import RoundResult

HEALTH, METRICS = "/healthz", "/metrics"

_PREFIX = "fedbeam"
_TEXT = "text/plain; charset=utf-8"
_METRICS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_ROUND_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 150, 300, 600, 1800, 3600)
_REQUEST_SECONDS = 10
# The first that matches a reason is its kind.
_REJECTIONS = {
    "too_large": r"^too large",
    "malformed": r"^(malformed|damaged|truncated|empty|unreadable|not a |a pickle|a TensorFlow)"
    r"|^line \d|^not FCv1|^a workbook|does not read|other data follows|TensorFlow bundle",
    "metadata": r"^its (num_examples|metadata)|^too many metrics|^a metric's name",
    "participations": r"--max-participations",
    "outlier": r"others' median",
    "non_finite": r"NaN|infinit|floating point",
    "wrong_tensors": r" is missing|; the (plan needs|model has) ",
    "out_of_range": r" is (above|negative|outside|longer) ",
    "other": "",
}
_FAILURES = {StorageError: "storage", JobError: "job", NotReadyError: "too_few_good_uploads"}
_ERRORS = (*_FAILURES.values(), "round", "request")
_COHORTS = ("stored", "not_formed", "too_few", "wrong_share", "round_closed", "storage", "fault")
_GAUGES = {
    "open_round": "The number of the open round.",
    "open_round_age_seconds": "The time since the last commit.",
    "open_round_uploads": "The clients that have uploaded to the open round.",
    "open_round_goal": "The number of uploads at which a round starts.",
    "open_round_stalled": "1 if the open round is overdue.",
    "privacy_epsilon": "The epsilon that the run has spent.",
    "privacy_max_epsilon": "The run's budget.",
}


class Reply(NamedTuple):
    status: int
    content_type: str
    body: bytes


class Health:
    """One driver's metrics, in a registry of their own. Any thread may use it."""

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._gauges: dict[str, float | None] = {}
        self._opened_at: float | None = None
        self._failure: str | None = None
        own = {"namespace": _PREFIX, "registry": self._registry}

        def counter(name: str, text: str, *kinds: str) -> prometheus.Counter:
            made = prometheus.Counter(name, text, ["kind"] if kinds else [], **own)  # type: ignore[arg-type]
            for kind in kinds:  # `increase` misses the first event of a series that is new.
                made.labels(kind)
            return made

        self._rounds = counter("rounds", "Rounds that were committed, by any driver.")
        self._accepted = counter("accepted_uploads", "Uploads that a round counted.")
        self._rejected = counter("rejected_uploads", "Uploads that failed a check.", *_REJECTIONS)
        self._errors = counter("errors", "Failed tries at a round, or at a request.", *_ERRORS)
        self._cohorts = counter("cohorts", "Cohorts of secure aggregation that ended.", *_COHORTS)
        self.late = counter("late_uploads", "Uploads stored after their round was listed.")
        self.rival_rounds = counter("rival_rounds", "Rounds that another driver committed.")
        self.refused_keys = counter("refused_keys", "Requests with a missing or wrong key.")
        text = "The time from a round's listing to its commit."
        self._seconds = prometheus.Histogram("round_seconds", text, buckets=_ROUND_SECONDS, **own)  # type: ignore[arg-type]
        prometheus.ProcessCollector(_PREFIX, registry=self._registry)
        self._registry.register(self)

    def set(self, **gauges: float | None) -> None:
        """Sets gauges by name. One that is `None` is not shown."""
        self._gauges.update(gauges)

    def opened(self, round: int, at: float) -> None:
        self._opened_at = at
        self.set(open_round=round, open_round_uploads=0, open_round_stalled=0)

    def committed(self, result: RoundResult) -> None:
        self.succeeded()
        self._rounds.inc()
        self.rival_rounds.inc(result.already_done)
        self._accepted.inc(result.accepted)
        self._seconds.observe(result.commit.seconds or 0)
        for reason in (result.rejected or {}).values():
            self.rejected(reason)

    def rejected(self, reason: str) -> None:
        kind = next(kind for kind, words in _REJECTIONS.items() if re.search(words, reason))
        self._rejected.labels(kind).inc()

    def cohort_ended(self, outcome: str) -> None:
        self._cohorts.labels(outcome).inc()

    def request_failed(self, kind: str) -> None:
        self._errors.labels(kind).inc()

    def failed(self, error: Exception) -> None:
        """Counts a failed try at a round. After a storage or job error, /healthz fails."""
        kind = next((kind for each, kind in _FAILURES.items() if isinstance(error, each)), "round")
        self._errors.labels(kind).inc()
        self._failure = kind if kind in ("storage", "job") else None

    def succeeded(self) -> None:
        self._failure = None

    def check(self) -> Reply:
        """Returns the reply to /healthz."""
        if failure := self._failure:
            return Reply(503, _TEXT, f"failing: {failure}\n".encode())
        return Reply(200, _TEXT, b"ok\n")

    def scrape(self) -> Reply:
        """Returns the reply to /metrics."""
        return Reply(200, _METRICS_TEXT, prometheus.generate_latest(self._registry))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields the gauges that have a value. The registry calls it."""
        age = self._opened_at and max(time.time() - self._opened_at, 0)
        for name, value in {**self._gauges, "open_round_age_seconds": age}.items():
            if value is not None:
                yield GaugeMetricFamily(f"{_PREFIX}_{name}", _GAUGES[name], value)


@contextlib.contextmanager
def serve_health(health: Health, host: str, port: int) -> Iterator[str]:
    """Answers /healthz and /metrics on a port of their own, and yields its URL.

    Raises:
        UsageError, ListenError: The address cannot be used.
    """
    if not (isinstance(port, int) and 0 <= port < 1 << 16):
        raise UsageError(f"There is no port {port!r}. Give 1 to 65535, or 0 for any.")
    pages: dict[str, Callable[[], Reply]] = {HEALTH: health.check, METRICS: health.scrape}

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = _REQUEST_SECONDS

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0])
            reply = page() if page else Reply(404, _TEXT, f"Try {HEALTH} or {METRICS}.\n".encode())
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type)
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Ignores a scraper that hung up."""

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:
        raise ListenError(
            f"Cannot listen on {host} port {port}: {getattr(error, 'strerror', None) or error}. "
            "Choose another --metrics-host or --metrics-port."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
        finally:
            server.shutdown()
