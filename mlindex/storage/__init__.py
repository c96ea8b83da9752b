"""Files at any fsspec URL, behind checked range reads, retries and atomic writes.

fsspec and asyncio are imported where they are used. A disk needs neither, and together they would
delay every command.
"""

from mlindex.storage.connection import Traffic
from mlindex.storage.credentials import StorageOptions
from mlindex.storage.disk_cache import DiskCache
from mlindex.storage.location import FileInfo, Location, Locator, remove_files, removed_afterwards
from mlindex.storage.pool import Pool, submitted_ahead
from mlindex.storage.reader import FileReader, Read, Result
from mlindex.storage.retry import RetryPolicy

__all__ = [
    "DiskCache",
    "FileInfo",
    "FileReader",
    "Location",
    "Locator",
    "Pool",
    "Read",
    "Result",
    "RetryPolicy",
    "StorageOptions",
    "Traffic",
    "remove_files",
    "removed_afterwards",
    "submitted_ahead",
]
