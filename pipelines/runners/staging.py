"""Packs the running fedbeam for workers that lack it, with no source tree and no network."""

import base64
import hashlib
import importlib.metadata
import os
import pathlib
import zipfile
from collections.abc import Collection, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import fedbeam
from fedbeam.errors import UsageError

_WORKER = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux"}
_WHEEL = "Wheel-Version: 1.0\nGenerator: fedbeam\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pinned_requirements(extras: Collection[str]) -> list[str]:
    """Every library that fedbeam needs, directly or not, at the version that is installed here."""
    versions: dict[str, str] = {}
    seen = set()
    waiting = [("fedbeam", extra) for extra in ("", *extras)]
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        name, extra = wanted
        try:
            installed = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            if name != "fedbeam":
                continue  # Only a worker's platform needs it, and its pip will choose a version.
            raise UsageError(
                "fedbeam is imported but not installed, so its libraries are unknown. "
                "Install it with pip, or name an image with --sdk_container_image."
            ) from None
        versions[name] = Version(installed.version).public
        for need in map(Requirement, installed.requires or ()):
            if need.marker is None or need.marker.evaluate({**_WORKER, "extra": extra}):
                waiting += [(canonicalize_name(need.name), each) for each in ("", *need.extras)]
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != "fedbeam"]


def write_wheel(folder: pathlib.Path, requirements: Collection[str]) -> pathlib.Path:
    stem = f"fedbeam-{fedbeam.__version__}"
    metadata = ["Metadata-Version: 2.1", "Name: fedbeam", f"Version: {fedbeam.__version__}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    files = dict(sorted(_package_files()))
    files[f"{stem}.dist-info/METADATA"] = "\n".join([*metadata, ""]).encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data, zipfile.ZIP_DEFLATED)
    return path


def _package_files() -> Iterator[tuple[str, bytes]]:
    package = pathlib.Path(fedbeam.__file__).parent
    # In a checkout, three of the subpackages are links.
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
        for path in (pathlib.Path(parent, name) for name in names if name[0] != "."):
            yield path.relative_to(package.parent).as_posix(), path.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
