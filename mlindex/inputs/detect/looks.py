"""What a cell looks like. Detection reasons from these; no value is ever changed by them."""

import re
from collections.abc import Iterable
from typing import Literal

from mlindex.inputs.base.input import MEDIA

Look = Literal["empty", "number", "bool", "file", "code", "text"]

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://\S+")

_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_EXTENSION = re.compile(r"\.([A-Za-z][A-Za-z0-9]{0,10})(?:[#:]\d+)?$")
_AFTER_FILE = re.compile(r"(\.\w+)([#@^~$*:]{2,}|[ ,;|])")
_MISSING = frozenset(("", "-", "na", "n/a", "nan", "null", "none", "unknown", "?"))
_EXTENSIONS = MEDIA.union(("npy", "npz", "pt", "pkl", "txt", "json", "xml", "pdf", "gz", "tar"))
_FIELD_WORDS = """
    address age alt annotation answer artist aspect audio author bbox body caption category
    channels city class client clip code col column comment completion content context count
    country created dataset date depth desc description dir doc document dur duration emotion end
    fname field file filename filepath first folder format fps frame genre gender group hash
    headline height id idx image img index input instruction item key keyword label lang language
    last len length license link locale location mask meta metadata name negative normalized note
    num number output page path photo positive prompt query question rate rating ratio raw
    reference response review score sentence sentiment set size source speaker split src start
    status style subject subset summary tag target text tgt time timestamp title token topic
    transcript transcription translation txt type uid uri url user utt utterance uuid val value
    video wav weight width word year ytid
"""
_FIELD_NAMES = frozenset(_FIELD_WORDS.split())


def look(cell: str) -> Look:
    """A "code" is an id, a date, a folder or the like: neither a word nor a sentence."""
    cell = cell.strip()
    if cell.lower() in _MISSING:
        return "empty"
    if cell.lower() in ("true", "false"):
        return "bool"
    if _NUMBER.fullmatch(cell):
        return "number"
    if URL.fullmatch(cell) or has_extension(cell):
        return "file"
    coded = " " not in cell and cell.isascii() and re.search(r"[\d/\\]", cell)
    return "code" if coded or re.match(r'\d+[-/:.]\d|\[["\'\d{\[]|\{["\']', cell) else "text"


def has_extension(cell: str) -> bool:
    match, is_path = _EXTENSION.search(cell[-32:]), "/" in cell and " " not in cell
    return match is not None and (is_path or match[1].lower() in _EXTENSIONS)


def has_known_extension(cell: str) -> bool:
    return "." in cell and cell.rpartition(".")[2].lower() in _EXTENSIONS


def mark_after_file(cell: str) -> str | None:
    """What follows a file's name in a cell that goes on, as in `a.jpg 1,2,3,4`."""
    return next((m[2] for m in _AFTER_FILE.finditer(cell) if has_known_extension(m[1])), None)


def is_key(cell: str) -> bool:
    """Whether a cell could be the path or id that begins a line."""
    if cell.endswith((".", ")", ",")):
        return False  # An item in a list, or its number.
    if re.fullmatch(r"\d\d?(?:[dDkK]|[a-z]{2,})", cell):
        return False  # Words of prompts: 4k, 35mm, 1girl.
    return look(cell) in ("file", "code", "number") or ("_" in cell and " " not in cell)


def could_be_name(cell: str) -> bool:
    cell = cell.strip()
    return bool(re.fullmatch(r"(?:[^\W\d]|#).{0,63}(?<![.!?,])", cell)) and cell.count(" ") < 4


def is_field_name(cell: str) -> bool:
    """Whether a cell is a name that manifests often use, such as `caption` or `imageUrl`."""
    cell = cell.strip()
    if not could_be_name(cell) or has_extension(cell):
        return False
    if re.fullmatch(r"(?:f|c|col|column|field)_?\d{1,3}|Unnamed: \d+", cell):
        return True
    words = re.split(r"[ _.-]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower().strip("_"))
    known = [word in _FIELD_NAMES or word.removesuffix("s") in _FIELD_NAMES for word in words]
    if len(words) == 1:
        return known[0] or bool(re.fullmatch(r"[a-z]{3,}(?:id|url|path|name)", words[0]))
    return all(known) or (" " not in cell and known[-1] and not re.search(r"\d", cell))


def share(flags: Iterable[object]) -> float:
    """The fraction of `flags` that are true; 0 if there are none."""
    values = [bool(flag) for flag in flags]
    return sum(values) / len(values) if values else 0.0
