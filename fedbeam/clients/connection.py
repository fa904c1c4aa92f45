"""A client's HTTP calls."""

import contextlib
import ssl
import textwrap
import urllib.parse
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeVar

import requests
import urllib3
from google.protobuf.message import DecodeError, Message
from isal import igzip

from fedbeam.clients import protocol
from fedbeam.clients.addresses import File, is_loopback
from fedbeam.clients.keys import ClientKey
from fedbeam.clients.patience import Patience
from fedbeam.compression import Buffer, gunzip
from fedbeam.errors import (
    DataError,
    FedbeamError,
    RefusedError,
    ServerError,
    UnavailableError,
    UsageError,
)
from fedbeam.protos import devices_pb2 as pb

Kind = TypeVar("Kind", bound=Message)

_TIMEOUTS = (10, 120)  # To connect, and between bytes.
_LARGEST_DOWNLOAD = 1 << 31
_PIECE_BYTES = 256 << 10
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Download(NamedTuple):
    data: bytes
    headers: Mapping[str, str]


class _Pieces:
    """A request's body. Sent whole, all of it would have to go within the timeout."""

    def __init__(self, data: Buffer) -> None:
        self._data = memoryview(data)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[bytes]:
        starts = range(0, len(self), _PIECE_BYTES)
        return (bytes(self._data[at : at + _PIECE_BYTES]) for at in starts)


class Connection:
    """Makes a client's calls, and turns each failure into an error that quotes no token.

    It repeats a call that may succeed later. Beyond this machine it needs TLS, unless `insecure`.
    """

    def __init__(
        self, key: ClientKey, cafile: File, patience: Patience, insecure: bool = False
    ) -> None:
        self._key, self.patience, self._insecure = key.current, patience, insecure
        self.may_have_acted = False
        """Whether the server may have acted on a failed try of the last call."""
        self._verify = _checked_authority(cafile) if cafile else True
        self._session = requests.Session()

    def close(self) -> None:
        self._session.close()

    def call(
        self, to: pb.ForwardingInfo, path: str, request: Message, reply: type[Kind], **names: str
    ) -> Kind:
        url, headers = f"{_url(to, path, names)}?%24alt=proto", self._headers(to, protocol.PROTOBUF)
        body = igzip.compress(request.SerializeToString())
        return parse(self._request("POST", url, headers, body).content, reply)

    def notify(self, to: pb.ForwardingInfo, path: str, request: Message, **names: str) -> None:
        """Makes a call on which nothing depends. It tries once, and ignores a failure."""
        url, headers = f"{_url(to, path, names)}?%24alt=proto", self._headers(to, protocol.PROTOBUF)
        with contextlib.suppress(FedbeamError):
            self._try("POST", url, headers, igzip.compress(request.SerializeToString()))

    def poll(self, to: pb.ForwardingInfo, operation: str, after: float) -> pb.Operation | None:
        """Returns an operation as it is after that many seconds, or `None` once `stop` is set."""
        if self.patience.stop.wait(after):
            return None
        url = f"{_url(to, '/v1/', {})}{urllib.parse.quote(operation)}?%24alt=proto"
        response = self._request("GET", url, self._headers(to))
        return parse(response.content, pb.Operation)

    def upload(self, slot: pb.ByteStreamResource, upload: bytes, compress: bool = True) -> None:
        to = slot.data_upload_forwarding_info
        url = _url(to, protocol.UPLOAD, {"resource": slot.resource_name}) + "?upload_protocol=raw"
        headers = self._headers(to, protocol.OCTETS, compress)
        self._request("POST", url, headers, igzip.compress(upload) if compress else upload)

    def fetch(self, resource: pb.Resource) -> Download:
        headers: Mapping[str, str] = {}
        if resource.uri:
            response = self._request("GET", resource.uri, {})
            data, headers = response.content, response.headers
            gzipped = headers.get("Content-Type", "").endswith(protocol.GZIP_SUFFIX)
        else:
            data = resource.inline_resource.data
            gzipped = resource.inline_resource.compression_format == protocol.GZIP
        try:
            return Download(bytes(gunzip(data, _LARGEST_DOWNLOAD)) if gzipped else data, headers)
        except DataError as error:
            raise ServerError(f"A download is unusable: {error}. Check the server.") from None

    def send(
        self,
        method: str,
        url: str,
        answers: Collection[int],
        headers: Mapping[str, str] | None = None,
        body: Buffer | None = None,
    ) -> requests.Response:
        """Makes a plain call with a Bearer key, and returns a reply of one of those statuses."""
        bearer = {"Authorization": f"Bearer {key}"} if (key := self._key()) else {}
        return self._request(method, url, {**(headers or {}), **bearer}, body, answers)

    def _headers(
        self, to: pb.ForwardingInfo, content_type: str = "", gzipped: bool = True
    ) -> dict[str, str]:
        body = {"Content-Type": content_type} if content_type else {}
        body |= {"Content-Encoding": "gzip"} if content_type and gzipped else {}
        own = {protocol.API_KEY_HEADER: key} if (key := self._key()) else {}
        return {**to.extra_request_headers, **own, **body}

    def _request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Buffer | None = None,
        answers: Collection[int] = (200,),
    ) -> requests.Response:
        def try_once() -> requests.Response:
            try:
                return self._try(method, url, headers, body, answers)
            except UnavailableError as error:
                self.may_have_acted |= error.may_have_acted
                raise

        self.may_have_acted = False
        return self.patience.retry(try_once, UnavailableError)

    def _try(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Buffer | None,
        answers: Collection[int] = (200,),
    ) -> requests.Response:
        host, local = check_secure(url, self._insecure)
        self._session.trust_env = not local  # A proxy cannot reach our loopback.
        try:
            response = self._session.request(
                method,
                url,
                headers=dict(headers),
                data=_Pieces(body) if body else None,
                # Or else an entry in ~/.netrc would replace the key.
                auth=(lambda request: request) if "Authorization" in headers else None,
                timeout=_TIMEOUTS,
                verify=self._verify,
                allow_redirects=False,  # The API key would follow.
            )
        except (OSError, ValueError) as error:
            raise _explain(host, error) from None
        if (status := response.status_code) in answers:
            return response
        words = response.content[:1000].decode(errors="replace")
        message = f"{host} answered {status}: {textwrap.shorten(words, 300)}"
        if status in _TRANSIENT_STATUSES:
            raise UnavailableError(message, may_have_acted=status >= 500)
        raise RefusedError(message, status)


def check_secure(url: str, insecure: bool = False) -> tuple[str, bool]:
    """Returns the URL's host and port, which hold no token, and whether they are this machine."""
    try:
        parts = urllib.parse.urlsplit(url)
    except ValueError:
        raise ServerError("The server named a malformed URL. Check its --public-url.") from None
    local = is_loopback(parts.hostname or "")
    if parts.scheme != "https" and not (parts.scheme == "http" and (local or insecure)):
        raise UsageError(
            f"{parts.scheme}://{parts.netloc} has no TLS, which a device needs beyond its own "
            "machine. Use https://, in the server's --public-url too."
        )
    return parts.netloc, local


def parse(data: bytes, kind: type[Kind]) -> Kind:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ServerError(
            f"The server's reply is no {kind.__name__}. Check that --server names a Federated "
            "Compute server."
        ) from None


def operation_result(operation: pb.Operation, kind: type[Kind]) -> Kind:
    if not operation.response.type_url.endswith(f"/{kind.DESCRIPTOR.full_name}"):
        cause = operation.error.message or "its operation is unfinished"
        raise ServerError(f"The server sent no {kind.__name__}: {cause}. Check the server.")
    return parse(operation.response.value, kind)


def _checked_authority(cafile: File) -> str:
    try:
        ssl.create_default_context(cafile=cafile)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"Cannot trust {cafile}: {cause}. Give a PEM certificate.") from None
    return str(cafile)


def _url(to: pb.ForwardingInfo, path: str, names: Mapping[str, str]) -> str:
    quoted = {key: urllib.parse.quote(name, safe="") for key, name in names.items()}
    return to.target_uri_prefix.rstrip("/") + path.format(**quoted)


def _explain(host: str, error: Exception) -> FedbeamError:
    """Returns our error for a failed request. The library's own quotes the URL, and so a token."""
    reason = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(error, requests.exceptions.SSLError) and not _is_cut_off(reason):
        return ServerError(
            f"TLS with {host} failed: {reason}. Check the URL, and give a private authority's "
            "certificate as --cafile."
        )
    if isinstance(error, ValueError):
        return ServerError(f"{host} named a URL or header that HTTP forbids. Check the server.")
    if isinstance(reason, urllib3.exceptions.ConnectTimeoutError):  # Also a refused connection.
        return UnavailableError(f"Cannot connect to {host}.", may_have_acted=False)
    return UnavailableError(f"The connection to {host} broke off.", may_have_acted=True)


def _is_cut_off(reason: object) -> bool:
    """Whether TLS failed only because the connection ended."""
    causes = getattr(reason, "args", ())
    return any(isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError) for cause in causes)
