"""The first pass over a source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import xxhash

from mlindex.manifests.inputs import Input
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.tasks import Runner, Scan
from mlindex.storage import Location


@dataclass(frozen=True)
class _TablePiece:
    table: pa.Table
    rows: int
    key: str

    def read(self) -> Iterator[pa.RecordBatch]:
        yield from self.table.to_batches(65536)


def scan(
    inputs: Sequence[Input],
    options: ReadingOptions,
    *,
    run: Runner,
    scratch: Location,
    rejects: Location,
    schema: pa.Schema | None = None,
    piece_bytes: int = 64 << 20,
    progress: Callable[[int], None] = lambda _: None,
) -> Scan:
    """Read in-memory data, plain CSV or Parquet, whole."""
    pieces = []
    for one in inputs:
        if one.location is None:
            arrow = hasattr(one.data, "__arrow_c_stream__")
            table = pa.table(one.data) if arrow else pa.Table.from_pylist(list(one.data))
        else:
            data = one.location.read()
            read = pyarrow.parquet.read_table if data[:4] == b"PAR1" else pyarrow.csv.read_csv
            table = read(pa.BufferReader(data))
        table = table.replace_schema_metadata()
        schema = schema or table.schema
        key = xxhash.xxh3_128_hexdigest(str(table.to_pydict()).encode())
        pieces.append(_TablePiece(table.cast(schema), len(table), key))
        progress(one.size)
    return Scan(schema, pieces, [], 0)
