"""The parts of fsspec that have no public name."""

from typing import Any


def options_in_url(backend: Any, url: str) -> dict[str, Any]:
    """Returns the storage options that a URL holds. The public `url_to_fs` would connect."""
    return backend._get_kwargs_from_urls(url)
