"""One class for each kind of store. It holds all that is particular to that store's client."""

import importlib

from mlindex.storage.clients import filesystem_class
from mlindex.storage.stores.base import AsyncStore, Details, Store

__all__ = ["AsyncStore", "Details", "Store", "store_class"]

# By the module of fsspec's class, so that a class which the user has registered is left alone.
_STORES = {
    "fsspec.implementations.local": ("disk", "Disk"),
    "fsspec.implementations.http": ("http", "Http"),
    "s3fs.core": ("s3", "S3"),
    "gcsfs.core": ("gcs", "Gcs"),
    "gcsfs.extended_gcsfs": ("gcs", "Gcs"),
    "adlfs.spec": ("azure", "Azure"),
    "ossfs.core": ("oss", "Oss"),
    "huggingface_hub.hf_file_system": ("hub", "Hub"),
}


def store_class(protocol: str) -> type[Store]:
    """The class for `protocol`. It is imported only now, as its client is optional."""
    client = "fsspec.implementations.local"
    if protocol != "file":
        client = filesystem_class(protocol).__module__
    if client not in _STORES:
        return Store
    module, name = _STORES[client]
    found: type[Store] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return found
