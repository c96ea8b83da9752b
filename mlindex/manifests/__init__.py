"""Users' files in, Arrow batches out. Other packages import from here, never from the modules."""

from mlindex.manifests.inputs import Input, extension, find_inputs
from mlindex.manifests.manifest import usable_names
from mlindex.manifests.options import FORMATS, QUOTINGS, TYPES, ReadingOptions
from mlindex.manifests.scanning import scan
from mlindex.manifests.tasks import Piece, Runner, Scan
from mlindex.manifests.text import decode_text

__all__ = [
    "FORMATS",
    "QUOTINGS",
    "TYPES",
    "Input",
    "Piece",
    "ReadingOptions",
    "Runner",
    "Scan",
    "decode_text",
    "extension",
    "find_inputs",
    "scan",
    "usable_names",
]
