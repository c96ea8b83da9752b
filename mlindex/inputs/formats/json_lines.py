"""JSON Lines.

Arrow's parser guesses dates, rounds long numbers and cannot tell a missing key from a null. So
types are learnt from Python's values, and Arrow gets a block only to confirm what is known.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

from mlindex.index.arrays import as_numpy, positions
from mlindex.inputs.base.manifest import Evidence, Manifest, ScanSetting, Types, values_in
from mlindex.inputs.base.rejects import Fault
from mlindex.inputs.base.text import undecodable
from mlindex.inputs.detect.head import Head
from mlindex.inputs.formats.lines import BlockSurvey, LineFile, LineParser
from mlindex.inputs.types.cells import EXACT_IN_FLOAT
from mlindex.inputs.types.shapes import (
    TOO_DEEP,
    Record,
    Shape,
    Shapes,
    by_position,
    to_batches,
    type_of,
)

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = re.compile(rb"[:,\[ ]-?0{19}")
_LEARNING_BYTES = 8 << 10
_WORTH_KEEPING_BYTES = 64 << 10


def survey_json_lines(head: Head, setting: ScanSetting) -> LineFile:
    positional = head.data.lstrip().startswith((b"[", b'"'))
    parser = JsonLines(head.options.types or {}, head.text.encoding, positional)
    parser.parse(head.data[:_LEARNING_BYTES], shapes := Shapes(parser.types))
    holds_gil = positional or "json" in shapes.fields.values()  # Arrow cannot parse those.
    stamp = head.info().stamp if head.size > _WORTH_KEEPING_BYTES else None
    return LineFile(head.text, parser, head.start, holds_gil, stamp=stamp)


@dataclass(frozen=True)
class JsonLines(LineParser):
    """A parser of JSON Lines. The lines of a `positional` file are arrays or strings."""

    types: Mapping[str, str]
    encoding: str
    positional: bool

    def survey(self, data: bytes, limit: int, final: bool, columns: Evidence) -> BlockSurvey:
        data = data[: data.index(b"\n", min(limit, len(data)) - 1) + 1]
        shapes = Shapes(self.types)
        shapes.fields = {name: known.shape for name, known in columns.items()}
        if not columns:
            self.parse(data[: data.find(b"\n", _LEARNING_BYTES) + 1 or None], shapes)
        shapes.values = round(sum(known.count for known in columns.values()))
        if table := _confirmed(data, shapes.fields):
            rows = table.num_rows
            shapes.values += sum(rows - column.null_count for column in table.columns)
            block = BlockSurvey(len(data), Counter(rows=rows, lines=rows), clean=True, parsed=table)
        else:
            records, faults = self.parse(data, shapes)
            tally = Counter(rows=len(records), lines=data.count(b"\n"))
            block = BlockSurvey(len(data), tally, faults=faults)
        columns.update(values_in(shapes))
        return block

    def read(self, data: bytes, clean: bool, types: Types) -> Iterator[pa.RecordBatch]:
        if clean and types and pa.json_() not in types.values():
            yield from _arrow_table(data, types, "ignore").to_batches()
        else:
            yield from to_batches(self.parse(data, Shapes(self.types))[0], types)

    def finish(self, manifest: Manifest, tally: Counter[str]) -> "JsonLines":
        manifest.description = "JSON Lines"
        return self

    def parse(self, data: bytes, shapes: Shapes) -> tuple[list[Record], list[Fault]]:
        records, faults = [], []
        # orjson turns whole numbers beyond 64 bits into floats.
        zeros = data.translate(_DIGITS_TO_ZERO)
        load = _load_exactly if b"0" * 19 in zeros and _LONG_NUMBER.search(zeros) else _load
        for number, line in enumerate(data.split(b"\n"), 1):
            if not line.strip():
                continue
            try:
                value = load(line)
                records.append(shapes.admit(by_position(value) if self.positional else value))
            except (ValueError, RecursionError) as error:
                text = line.rstrip(b"\r").decode(errors="backslashreplace")
                faults.append(Fault(number, self._reason(error), text))
        return records, faults

    def _reason(self, error: Exception) -> str:
        if isinstance(error, json.JSONDecodeError):
            return f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
        if isinstance(error, UnicodeDecodeError):
            return undecodable(self.encoding)
        return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _confirmed(data: bytes, fields: Mapping[str, Shape]) -> pa.Table | None:
    """The records, if each line is one and has the known shapes."""
    if not fields or "json" in fields.values():
        return None
    text = np.frombuffer(data, np.uint8)
    ends = positions(text, b"\n")
    if text[0] != ord("{") or (text[ends[:-1] + 1] != ord("{")).any():
        return None
    if len(ends) * len(fields) > 2 * len(data):
        return None  # Most keys are missing from most records, and Arrow would hold all the nulls.
    try:
        table = _arrow_table(
            data, {name: type_of(shape) for name, shape in fields.items()}, "error"
        )
        if text.max() > 127 or b"\\" in data:  # Only then can a string be invalid.
            table.validate(full=True)
    except pa.ArrowException:
        return None
    exact = all(_is_exact(part, s) for name, s in fields.items() for part in table[name].chunks)
    return table if exact and table.num_rows == len(ends) else None


def _is_exact(array: pa.Array, shape: Shape) -> bool:
    if shape in ("int", "float"):
        numbers = as_numpy(array, np.int64 if shape == "int" else np.float64)
        return not ((numbers >= EXACT_IN_FLOAT) | (numbers <= -EXACT_IN_FLOAT)).any()
    if isinstance(shape, str):
        return True
    if shape[0] == "list":
        return _is_exact(array.flatten(), shape[1])
    members = zip(array.flatten(), shape[1], strict=True)
    return all(m.null_count == array.null_count and _is_exact(m, s) for m, (_, s) in members)


def _arrow_table(data: bytes, types: Types, on_other_keys: str) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(
            pa.schema(types.items()), unexpected_field_behavior=on_other_keys
        ),
    )


def _load(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        return _load_exactly(line)


def _load_exactly(line: bytes) -> Any:
    """Python's parser also takes the NaN that it writes. Joined files leave byte-order marks."""
    return json.loads(line.decode().removeprefix("\ufeff"))
