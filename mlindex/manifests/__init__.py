"""Users' files in, Arrow batches out. Other packages import from here, never from the modules."""

from mlindex.manifests.detect import Detected, detect_options
from mlindex.manifests.inputs import Input, as_input, extension, find_inputs
from mlindex.manifests.manifest import usable_names
from mlindex.manifests.media.kinds import MEDIA
from mlindex.manifests.media.listing import Media
from mlindex.manifests.media.ranges import MARK, Range
from mlindex.manifests.media.survey import is_media
from mlindex.manifests.options import FORMATS, QUOTINGS, TYPES, ReadingOptions
from mlindex.manifests.rejects import Fault, Faults, write_rejects
from mlindex.manifests.scanning import scan
from mlindex.manifests.tasks import Guessing, InputChangedError, Piece, Runner, Scan
from mlindex.manifests.text import decode_text, first_line
from mlindex.manifests.types.open_types import retyped
from mlindex.manifests.types.plain import plain_batches, plain_type

__all__ = [
    "FORMATS",
    "MARK",
    "MEDIA",
    "QUOTINGS",
    "TYPES",
    "Detected",
    "Fault",
    "Faults",
    "Guessing",
    "Input",
    "InputChangedError",
    "Media",
    "Piece",
    "Range",
    "ReadingOptions",
    "Runner",
    "Scan",
    "as_input",
    "decode_text",
    "detect_options",
    "extension",
    "find_inputs",
    "first_line",
    "is_media",
    "plain_batches",
    "plain_type",
    "retyped",
    "scan",
    "usable_names",
    "write_rejects",
]
