"""Files on local disk or in object storage. Nothing else in fedbeam uses fsspec."""

from fedbeam.storage.folder import Folder, Listing
from fedbeam.storage.locations import Location, StorageOptions, open_folder, read_file, with_options

__all__ = [
    "Folder",
    "Listing",
    "Location",
    "StorageOptions",
    "open_folder",
    "read_file",
    "with_options",
]
