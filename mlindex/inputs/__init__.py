"""Users' files in, Arrow batches out. Other packages import from here, never from the modules."""

from mlindex.inputs.base.input import MEDIA, Input, Media, as_input, extension, is_media
from mlindex.inputs.base.manifest import Origin, Scan
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.base.rejects import Fault, Faults, write_rejects
from mlindex.inputs.base.text import decode_text, first_line
from mlindex.inputs.finding import find_inputs
from mlindex.inputs.fitting import retyped
from mlindex.inputs.scanning import INPUT_FLAGS, detect_layout, scan
from mlindex.inputs.types.plain import plain_batches, plain_type, usable_names

__all__ = [
    "INPUT_FLAGS",
    "MEDIA",
    "Fault",
    "Faults",
    "Input",
    "InputOptions",
    "Media",
    "Origin",
    "Scan",
    "as_input",
    "decode_text",
    "detect_layout",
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
