"""Index training manifests of any size, and draw mixed, resumable batches from them.

Names are imported on first use, so that the command line never pays for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "errors": (
        "ArgumentError",
        "ConflictError",
        "CorruptIndexError",
        "FormatVersionError",
        "IndexExistsError",
        "ManifestError",
        "MissingExtraError",
        "MlindexError",
        "MlindexWarning",
        "NotFoundError",
        "StateError",
        "StorageError",
    ),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'mlindex' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mlindex.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME_OF})
