"""Files on local disk or in object storage. Nothing else in fedbeam uses fsspec."""

from fedbeam.storage.folder import Folder, Listing, map_on_threads
from fedbeam.storage.locations import Location, StorageOptions, open_folder, read_file, with_options

__all__ = [
    "Folder",
    "Listing",
    "Location",
    "StorageOptions",
    "map_on_threads",
    "open_folder",
    "read_file",
    "with_options",
]
