"""Reads query.toml. The error for a mistake in it names the key and the remedy."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import numpy as np

from fedbeam.engine.queries.query import MAX_DOMAIN, MAX_PRIVATE_KEY_BYTES
from fedbeam.errors import UsageError

TYPES = {
    **dict.fromkeys(["string", "bytes"], np.dtype(object)),
    **{name: np.dtype(name) for name in ("int32", "int64", "float32", "float64")},
}
_ALIASES = {"float": "float32", "double": "float64"}
BOUNDS = ("max", "l1", "l2")
_TOP = ("collection", "min_contributors", "keys", "sums", "privacy")
_PRIVACY = ("epsilon", "delta", "max_groups", "domain")
_MAX_FILE_BYTES, _MAX_COLUMNS = 64 << 20, 1000


@dataclasses.dataclass(frozen=True)
class PrivacyTable:
    """The table [privacy]."""

    epsilon: float
    delta: float
    max_groups: int
    domain: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class QueryFile:
    """What a query.toml says. Keys and sums map each column to one of `TYPES`."""

    collection: str
    min_contributors: int | None
    keys: dict[str, str]
    sums: dict[str, str]
    bounds: dict[str, dict[str, float]]
    """For each sum, those of `BOUNDS` that it has."""
    privacy: PrivacyTable | None


def parse_toml(data: bytes, name: str) -> dict[str, Any]:
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{name} is over 64 MB. Give it a smaller domain, or none.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{name} is not valid TOML: {error}. Correct that line, and put text in plain quotes."
        ) from None


def read_query_file(given: Mapping[str, Any], name: str) -> QueryFile:
    """Returns the query, or raises a UsageError that starts with `name`."""
    try:
        return _read(given)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _read(given: Mapping[str, Any]) -> QueryFile:
    _require_known(given, _TOP, "")
    tables = {name: _table(given.get(name, {}), name) for name in ("keys", "sums", "privacy")}
    for table, entries in tables.items():
        if isinstance(entries.get("min_contributors"), int):
            raise UsageError(
                f"{table}.min_contributors is inside a table. Move it above the first [table]."
            )
    collection = given.get("collection")
    if not (isinstance(collection, str) and collection.strip()):
        _refuse("collection", collection, 'what a device queries, such as "app:/events"')
    keys = {name: _type(kind, f"keys.{name}", TYPES) for name, kind in tables["keys"].items()}
    sums, bounds = {}, {}
    for name, entry in tables["sums"].items():
        sums[name], bounds[name] = _read_sum(entry, f"sums.{name}")
    _check_names(keys, sums)

    minimum = given.get("min_contributors")
    if minimum is not None or "privacy" not in given:
        hint = ", the fewest clients that a published group may have, or add a [privacy] table"
        minimum = _count(minimum, "min_contributors", hint if minimum is None else "")
    privacy = _read_privacy(tables["privacy"], keys) if "privacy" in given else None
    if privacy:
        is_open = not (minimum or privacy.domain)
        if is_open and not sums:
            raise UsageError(
                "sums is empty, so no noise would hide a rare key. Add a sum, or min_contributors."
            )
        for name, own in bounds.items():
            if not own or (is_open and "max" not in own):
                _refuse(f"sums.{name}.max", None, "the most that one client may add to a group")
    return QueryFile(collection, minimum, keys, sums, bounds, privacy)


def _read_sum(entry: Any, key: str) -> tuple[str, dict[str, float]]:
    numeric = [name for name, dtype in TYPES.items() if not dtype.hasobject]
    if not isinstance(entry, Mapping):
        return _type(entry, key, numeric), {}
    _require_known(entry, ("type", *BOUNDS), f"{key}.")
    kind = _type(entry.get("type"), f"{key}.type", numeric)
    bounds = {name: _positive(entry[name], f"{key}.{name}") for name in BOUNDS if name in entry}
    if TYPES[kind].kind == "i" and "max" in bounds:
        bounds["max"] = _count(bounds["max"], f"{key}.max", f", since the column is {kind}")
    return kind, bounds


def _check_names(keys: Collection[str], sums: Collection[str]) -> None:
    if not 0 < len(keys) + len(sums) <= _MAX_COLUMNS:
        raise UsageError(f"keys and sums must have 1 to {_MAX_COLUMNS:,} columns between them.")
    for key, name in [*((f"keys.{n}", n) for n in keys), *((f"sums.{n}", n) for n in sums)]:
        if not (name.strip() and name.isprintable() and len(name) <= 200):
            raise UsageError(f"{key[:220]!r} is not a valid column name. Use printable text.")
        if name in keys and name in sums:
            raise UsageError(f"sums.{name} is also among the keys. Rename one of the two.")


def _read_privacy(table: Mapping[str, Any], keys: Mapping[str, str]) -> PrivacyTable:
    _require_known(table, _PRIVACY, "privacy.")
    epsilon = _positive(table.get("epsilon"), "privacy.epsilon")
    delta = table.get("delta")
    if not (isinstance(delta, float) and 0 < delta < 1):
        _refuse("privacy.delta", delta, "a number above 0 and below 1, such as 1e-6")
    hint = ", the most groups that one client may add to"
    groups = _count(table.get("max_groups", None if keys else 1), "privacy.max_groups", hint)
    domain = {}
    if "domain" in table:
        if not keys:
            raise UsageError("privacy.domain lists keys' values, and there is no key. Remove it.")
        listed = _table(table["domain"], "privacy.domain")
        _require_known(listed, keys, "privacy.domain.")
        domain = {n: _values(listed.get(n), f"privacy.domain.{n}", keys[n]) for n in keys}
        if math.prod(map(len, domain.values())) > MAX_DOMAIN:
            raise UsageError(f"privacy.domain has over {MAX_DOMAIN:,} groups. List fewer values.")
    return PrivacyTable(epsilon, delta, groups, domain)


def _values(given: Any, key: str, kind: str) -> np.ndarray:
    dtype = TYPES[kind]
    if not (isinstance(given, list | tuple) and given):
        _refuse(key, given, f"a list of the {kind} values that this key may have")
    for value in given:
        if dtype.hasobject:
            fits = isinstance(value, str) and len(value.encode()) <= MAX_PRIVATE_KEY_BYTES
        elif dtype.kind == "i":
            fits = type(value) is int and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        else:
            fits = type(value) in (int, float) and abs(value) <= float(np.finfo(dtype).max)
        if not fits:
            limit = f" of up to {MAX_PRIVATE_KEY_BYTES} bytes" if dtype.hasobject else ""
            raise UsageError(f"{key} holds {value!r:.60}. List only {kind} values{limit}.")
    values = np.array([each.encode() for each in given] if dtype.hasobject else given, dtype)
    if len(set(values.tolist())) < len(values):
        raise UsageError(f"{key} lists a value twice. Remove the repeat.")
    return values


def _table(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        _refuse(key, value, f"a table, which starts with the line [{key}]")
    return value


def _type(value: Any, key: str, allowed: Collection[str]) -> str:
    kind = _ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else ""
    if kind not in allowed:
        _refuse(key, value, "one of " + ", ".join(f'"{each}"' for each in allowed))
    return kind


def _positive(value: Any, key: str) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e300:
        _refuse(key, value, "a number above 0")
    return value


def _count(value: Any, key: str, hint: str) -> int:
    if type(value) not in (int, float) or not 1 <= value < 1 << 63 or value % 1:
        _refuse(key, value, f"a whole number of at least 1{hint}")
    return int(value)


def _require_known(table: Mapping[str, Any], known: Collection[str], prefix: str) -> None:
    if unknown := [name for name in table if name not in known]:
        close = difflib.get_close_matches(str(unknown[0]).lower(), known, 1)
        remedy = f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}."
        raise UsageError(f"{prefix}{unknown[0]} is unknown. {remedy}")


def _refuse(key: str, value: Any, wanted: str) -> NoReturn:
    found = "missing" if value is None else f"{value!r:.60}"
    raise UsageError(f"{key} is {found}. Give {wanted}.")
