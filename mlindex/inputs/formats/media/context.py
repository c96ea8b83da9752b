"""What a scan lends to the readers of media."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.rejects import Faults
from mlindex.inputs.base.scan import Scan
from mlindex.storage import Location


@dataclass(frozen=True)
class MediaContext:
    """It is picklable, so a task can have it.

    `schema` is the source's own on an append. `scan` is the scan itself, for metadata files.
    """

    options: InputOptions
    scratch: Location
    piece_bytes: int
    schema: pa.Schema | None
    scan: Callable[..., Scan]

    def faults(self, name: str) -> Faults:
        """A place for the bad rows of the input `name`."""
        return Faults(self.scratch if self.options.on_error == "skip" else None, name)
