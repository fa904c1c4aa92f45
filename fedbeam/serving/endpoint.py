"""Where the server listens, and whom it lets in."""

import dataclasses
import ipaddress
import socket
import ssl
from typing import NoReturn

from fedbeam.clients.addresses import File, base_url, is_loopback
from fedbeam.errors import ListenError, UsageError
from fedbeam.storage import Location

_BACKLOG = 2048


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A server's address, certificate and API keys, as `serve` documents them."""

    host: str = "localhost"
    port: int = 0
    certfile: File = None
    keyfile: File = None
    public_url: str | None = None
    api_key: str | None = dataclasses.field(default=None, repr=False)
    allow_anyone: bool = False
    api_key_file: Location | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.port, int) and 0 <= self.port < 1 << 16):
            raise UsageError(f"There is no port {self.port!r}. Give 1 to 65535, or 0 for any.")
        if self.keyfile and not self.certfile:
            raise UsageError("--keyfile needs --certfile. Give both to serve TLS.")
        if self.public_url is not None:
            base_url(self.public_url, "--public-url")
        if self.is_local_only and not (is_loopback(self.host) and self.public_url is None):
            raise UsageError(
                f"Anyone who reaches {self.public_url or repr(self.host)} could download the model "
                "and send updates. Give --api-key-file, or --allow-anyone to stay open (in "
                "Python, api_key, api_key_file or allow_anyone)."
            )

    @property
    def is_local_only(self) -> bool:
        """Whether only this machine may use the server."""
        return self.api_key is None and self.api_key_file is None and not self.allow_anyone

    def listen(self) -> socket.socket:
        try:
            found = socket.getaddrinfo(
                self.host or None, self.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            return socket.create_server(address, family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise ListenError(
                f"Cannot listen on {self.host} port {self.port}: {cause}. "
                "Choose another --host or --port."
            ) from None

    def tls(self) -> ssl.SSLContext | None:
        if not self.certfile:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certfile, self.keyfile, self._refuse_passphrase)
        except OSError as error:
            unreadable = not isinstance(error, ssl.SSLError)
            cause = error.strerror if unreadable else "they are no PEM certificate and its key"
            raise UsageError(
                f"Cannot serve TLS with {self.certfile} and {self.keyfile or 'no --keyfile'}: "
                f"{cause}. Give the certificate chain as --certfile and its key as --keyfile."
            ) from None
        return context

    def local_url(self, port: int) -> str:
        # Devices allow plain HTTP only for the very name "localhost".
        plain_loopback = self.host == "127.0.0.1" and not self.certfile
        host = "localhost" if plain_loopback or self._is_every_address else self.host
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{port}"

    def reply_url(self, port: int) -> str | None:
        """Returns the URL that replies name, or `None` if only the device knows the host."""
        if self.public_url is not None:
            return base_url(self.public_url, "--public-url")
        return None if self._is_every_address else self.local_url(port)

    @property
    def scheme(self) -> str:
        return "https" if self.certfile else "http"

    @property
    def _is_every_address(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_unspecified
        except ValueError:
            return not self.host

    def _refuse_passphrase(self) -> NoReturn:
        """Raises, where OpenSSL would wait for a passphrase on the terminal."""
        raise UsageError(
            f"The key in {self.keyfile or self.certfile} has a passphrase. "
            "Remove it with `openssl pkey`."
        )
