"""API keys, and the file that holds them."""

import contextlib
import hashlib
import re
from collections.abc import Iterator

from fedbeam.clients.protocol import check_api_key
from fedbeam.errors import StorageError, UsageError
from fedbeam.runs.uploads import check_client_name
from fedbeam.storage import Location, read_file

_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*[0-9])[A-Za-z0-9+/=_-]{24,}")
_OTHER_SEPARATOR = re.compile(r"\S+[:,;] \S|\S+ [=:,;]|[0-9a-f]{24,}[,;]|\S+[,;][0-9a-f]{24}")
_SHORTEST_REAL_KEY = 24


class ApiKeys:
    """The keys that a server takes, each maybe tied to a client's name.

    A key file has a key on each line, and after it maybe a space and a name.

    Raises:
        UsageError, StorageError: The key or the file cannot be used.
    """

    def __init__(self, key: str | None = None, file: Location | None = None) -> None:
        if key is not None and file is not None:
            raise UsageError("api_key and api_key_file are both given. Give one of them.")
        self.file, self.are_required = file, not (key is None and file is None)
        self._entries: dict[str, tuple[str, str | None]] = {}
        if key is not None:
            self._entries[_digest(check_api_key(key))] = (key, None)
        self._names: set[str | None] = set()
        self._applied = self._last_read = None if file is None else read_file(file)
        if self._applied is not None and (problems := self._apply(self._applied)):
            raise UsageError(problems[0])

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._entries.values())

    @property
    def have_names(self) -> bool:
        return any(self._names)

    def is_taken(self, client: str) -> bool:
        """Whether a name is tied to a key."""
        return client in self._names

    def client(self, given: str) -> str | None:
        """Returns the name that a key is tied to, if any. Raises KeyError for a wrong key."""
        return self._entries[_digest(given)][1]  # By hash, so that timing reveals no key.

    def refresh(self) -> list[str] | None:
        """Takes up a change to the file, and returns its problems. Returns `None` with no change.

        A change counts once two reads agree, so that a file is never caught half written. A bad
        line is skipped, so that other keys can still be withdrawn.
        """
        assert self.file is not None
        try:
            content, problems = read_file(self.file), []
        except StorageError as error:
            content, problems = None, [f"The keys stay as they were. {error}"]
        is_settled, self._last_read = content == self._last_read, content
        if not is_settled or content == self._applied:
            return None
        self._applied = content
        return problems if content is None else self._apply(content)

    def _apply(self, content: bytes) -> list[str]:
        entries: dict[str, tuple[str, str | None]] = {}
        problems = []
        for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                where = f"line {number} of {self.file}"
                try:
                    key, name = _parse_line(line, where)
                    if entries.setdefault(_digest(key), (key, name)) != (key, name):
                        raise UsageError(f"The key on {where} has another name above. Keep one.")
                except UsageError as error:
                    problems.append(str(error))
        self._entries, self._names = entries, {name for _, name in entries.values()}
        if not (entries or problems):
            problems.append(f"{self.file} holds no key. Add one, as from `openssl rand -hex 32`.")
        return problems


def _parse_line(line: str, where: str) -> tuple[str, str | None]:
    """Returns a line's key and name. No error quotes the line, as either part may be a secret."""
    key, *rest = line.split(maxsplit=1)
    check_api_key(key, f"The API key on {where}")
    name = re.sub(r"(^|\s)#.*", "", "".join(rest)).strip()
    # Taken as written, a name would be a key that anyone can guess.
    is_swapped = len(key) < _SHORTEST_REAL_KEY and _LOOKS_LIKE_A_KEY.fullmatch(name)
    if is_swapped or _OTHER_SEPARATOR.match(f"{key} {name}"):
        raise UsageError(f"Cannot read {where}. Write the key first, then a space and the name.")
    try:
        return key, check_client_name(name) if name else None
    except UsageError:
        raise UsageError(
            f"The name on {where} cannot be a client's. Use up to 200 bytes of printable text, "
            "with no slash and no dot at its start."
        ) from None


class ClientKey:
    """A client's own key, if it has one. A key file is read for each call, so it may change."""

    def __init__(self, key: str | None = None, file: Location | None = None) -> None:
        self._file, self._key = file, _only_key(ApiKeys(key, file))

    def current(self) -> str | None:
        if self._file is not None:
            with contextlib.suppress(UsageError, StorageError):  # It may be half written.
                self._key = _only_key(ApiKeys(file=self._file))
        return self._key


def _only_key(keys: ApiKeys) -> str | None:
    if len(keys) > 1:
        raise UsageError(f"{keys.file} holds several keys. Give a client a file with only its own.")
    return next(iter(keys), None)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
