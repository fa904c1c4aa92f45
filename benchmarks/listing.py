"""A listing of a million uploads, through s3fs, from a stand-in that only answers listings.

A real store on this machine would take an hour to fill, and the cores to answer.
"""

import bisect
import http.server
import multiprocessing
import pathlib
import time
import unittest.mock
import urllib.parse
from collections.abc import Iterator

from benchmarks.timing import Row, seconds, speedup
from fedbeam.storage import listing
from tests.support import cloud

UPLOADS, PAGE, SECONDS_A_PAGE = 1_000_000, 1000, 0.1
NAMES = [f"uploads/client-{number:07d}" for number in range(UPLOADS)]
_DETAILS = "<LastModified>2027-01-01T00:00:00Z</LastModified><ETag>0</ETag><Size>1</Size>"


class _Lister(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        at = bisect.bisect(NAMES, query.get("continuation-token") or query.get("start-after", ""))
        page = NAMES[at : at + PAGE]
        text = "".join(f"<Contents><Key>{name}</Key>{_DETAILS}</Contents>" for name in page)
        if at + PAGE < UPLOADS:
            text += f"<NextContinuationToken>{page[-1]}</NextContinuationToken>"
        body = f"<ListBucketResult>{text}</ListBucketResult>".encode()
        time.sleep(SECONDS_A_PAGE)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def long_listing(scratch: pathlib.Path) -> Iterator[Row]:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Lister) as server:
        multiprocessing.get_context("fork").Process(
            target=server.serve_forever, daemon=True
        ).start()
        folder = cloud.Store("s3", f"http://127.0.0.1:{server.server_port}").folder("uploads")

        def list_all() -> None:
            assert len(folder.list()) == UPLOADS

        ours = seconds(list_all)
        with unittest.mock.patch.object(listing, "PAGES_ONE_BY_ONE", UPLOADS):
            one_by_one = seconds(list_all)
    yield speedup(f"Listing {UPLOADS:,} uploads", ours, one_by_one, "page by page", None)
