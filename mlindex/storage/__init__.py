"""Files at any fsspec URL, behind checked range reads, retries and atomic writes."""

from mlindex.storage.clients import StorageOptions
from mlindex.storage.connection import Traffic
from mlindex.storage.disk_cache import DiskCache
from mlindex.storage.location import FileInfo, Location
from mlindex.storage.pool import Pool, submitted_ahead
from mlindex.storage.retry import RetryPolicy

__all__ = [
    "DiskCache",
    "FileInfo",
    "Location",
    "Pool",
    "RetryPolicy",
    "StorageOptions",
    "Traffic",
    "submitted_ahead",
]
