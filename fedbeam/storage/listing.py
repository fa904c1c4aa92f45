"""Lists a large folder of a bucket as several ranges of names, side by side.

A bucket gives one page for each request, and each page says where the next begins. But it can also
begin after any name, and the names so far suggest where the others lie.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedbeam.storage.folder import Listing, map_on_threads

Entry = tuple[str, dict[str, Any]]
"""A name, with its size and version. A delete marker has no size, and a cut-off name neither."""

_Pages = Callable[[str], Iterator[Sequence[Entry]]]
_Range = tuple[str, str | None]
"""The names after the first, up to and including the second."""

# Each range wastes part of a page, which only a long listing makes up for.
PAGES_ONE_BY_ONE = 50
_PAGES_AT_A_TIME = 10
_THREADS = 16


class _OutOfOrder(Exception):
    """The store does not sort its names, so ranges could miss some."""


def list_all(pages_after: _Pages) -> Listing:
    """Returns a folder's listing, given what yields the pages that follow a name."""
    found: Listing = {}
    for number, page in enumerate(pages_after(""), 1):
        found |= _sizes(page)
        if number == PAGES_ONE_BY_ONE and page:
            with contextlib.suppress(_OutOfOrder):
                _require_order(list(found))
                _list_ranges(pages_after, _cut(list(_sizes(page)), None), found)
                break
    return found


def _list_ranges(pages_after: _Pages, ranges: list[_Range], found: Listing) -> None:
    def advance(names: _Range) -> list[_Range]:
        """Lists the range's first pages, and returns what is left of it."""
        after, last = names
        for number, page in enumerate(map(_sizes, filter(None, pages_after(after))), 1):
            _require_order([after, *page])
            found.update(page)
            after = max(page)
            if last is not None and after >= last:
                break
            if number == _PAGES_AT_A_TIME:
                return _cut(list(page), last) if len(ranges) < _THREADS else [(after, last)]
        return []

    while ranges:
        ranges = list(itertools.chain(*map_on_threads(advance, ranges, _THREADS)))


def _cut(page: Sequence[str], last: str | None) -> list[_Range]:
    """Returns ranges that cover all from this page's end to `last`, most of them many pages."""
    end = page[-1]
    shared = next((at for at in range(len(end)) if page[0][: at + 1] != end[: at + 1]), len(end))
    letters = sorted({c for name in page for c in name[shared : shared + 2] if c.isalnum()})
    letters = letters[:: 1 + len(letters) // (_THREADS + 1)]
    cuts = {end[:at] + letter for at in range(max(shared - 5, 0), shared) for letter in letters}
    inside = sorted(cut for cut in cuts if end < cut and (last is None or cut < last))
    return list(zip([end, *inside], [*inside, last], strict=True))


def _sizes(page: Sequence[Entry]) -> Listing:
    return {name: info.get("size") for name, info in page}


def _require_order(names: Sequence[str]) -> None:
    if any(earlier >= later for earlier, later in itertools.pairwise(names)):
        raise _OutOfOrder
