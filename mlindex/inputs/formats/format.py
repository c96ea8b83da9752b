"""`Format`: what the scan asks of each kind of manifest."""

from typing import NamedTuple, Protocol

from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.lines import LineFile
from mlindex.storage import Location


class ScanSetting(NamedTuple):
    """What a survey needs to know of its scan.

    `expected` are the fields that the source is known to have. Bad rows go under `skipped`, and
    without it the first one stops the build.
    """

    expected: tuple[str, ...]
    skipped: Location | None
    piece_bytes: int


class Format(Protocol):
    """The option `format` takes any of its `names`, and help shows the first.

    `extensions` only choose the manifests in a folder.
    """

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def extensions(self) -> tuple[str, ...]: ...

    def matches(self, head: Head) -> bool:
        """Whether a file has this format, given that it has none of those listed before it."""

    def survey(self, head: Head, setting: ScanSetting) -> Manifest | LineFile:
        """A file's fields and pieces. A file of lines is left to be surveyed in parallel."""
