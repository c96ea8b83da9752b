"""Ids that look like decimals, such as 2101.10000 and 2101.1, which are one float."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.formats.lines import LinePiece
from mlindex.inputs.types.cells import CellSorts
from mlindex.wording import option

_MOST_VALUES = 500_000  # Of those with spare zeros. Later ones are not compared, to bound memory.
_DECIMAL, _PADDED = r"^-?[0-9]+\.[0-9]+$", r"^-?[0-9]+\.[0-9]*[1-9]0+$"  # 1.00 is no id.


def check_spellings(
    manifests: Sequence[Manifest],
    columns: Mapping[str, CellSorts],
    types: Mapping[str, str],
    run: Runner,
) -> None:
    """Stop if two cells of one of `columns` differ only in the zeros that end them.

    Few columns need a look, as a writer of numbers either fixes their places or drops such zeros.
    """
    for column, known in columns.items():
        if not known.padded or len(known.places) < 2:
            continue
        having = (m for m in manifests if isinstance(m.columns.get(column), CellSorts))
        having = (m for m in having if column not in m.constants)
        pieces = [piece for m in having for piece in m.pieces if isinstance(piece, LinePiece)]
        padded = pa.nulls(0, pa.string())
        for found in run(partial(_padded, piece, column) for piece in pieces):
            padded = _first_distinct(padded, found)
        tasks = (partial(_twins, piece, column, padded) for piece in pieces if len(padded))
        for twins in filter(None, run(tasks)):
            text, number = (option("types", {**types, column: k}) for k in ("str", "float"))
            raise ManifestError(
                f"The field {column!r} has both {twins[0]} and {twins[1]}, which are the same "
                f"number. Pass {text} if they are ids, or {number} if they are numbers."
            )


def _padded(piece: LinePiece, column: str) -> pa.Array:
    padded = pa.nulls(0, pa.string())
    for cells in _cells(piece, column, _PADDED):
        padded = _first_distinct(padded, cells)
    return padded


def _twins(piece: LinePiece, column: str, padded: pa.Array) -> tuple[str, str] | None:
    """One of `padded`, and a cell that differs from it only in its last zeros."""
    stems = pc.ascii_rtrim(padded, "0")
    for cells in _cells(piece, column, _DECIMAL):
        others = padded.take(pc.index_in(pc.ascii_rtrim(cells, "0"), stems))
        for place in pc.indices_nonzero(pc.not_equal(cells, others))[:1].to_pylist():
            return others[place].as_py(), cells[place].as_py()
    return None


def _cells(piece: LinePiece, column: str, pattern: str) -> Iterator[pa.Array]:
    for batch in replace(piece, types={column: pa.string()}).read():
        cells = pc.ascii_trim(batch[column], " ")
        yield cells.filter(pc.match_substring_regex(cells, pattern))


def _first_distinct(known: pa.Array, more: pa.Array) -> pa.Array:
    full = len(known) >= _MOST_VALUES
    return known if full else pa.concat_arrays([known, more]).unique()[:_MOST_VALUES]
