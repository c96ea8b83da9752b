"""What a scan lends to the readers of media."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.base.scan import Scan
from mlindex.storage import Location


@dataclass(frozen=True)
class Context:
    """It is picklable, so a task can have it.

    `schema` is the source's own on an append. `scan` is the scan itself, for metadata files.
    """

    options: ReadingOptions
    scratch: Location
    piece_bytes: int
    schema: pa.Schema | None
    scan: Callable[..., Scan]


class MediaManifest(Manifest):
    """The records of media files or archives, whose paths were made by the scan."""
