"""The records that everyone reads: path, width, height and caption, about 150 bytes as CSV."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

FIELDS = ["path", "width", "height", "caption"]
FOLDERS = 500  # Each holds consecutive records, so a path tells where its record is stored.
VOCABULARY, CAPTION_WORDS, PIECE = 20_000, 15, 250_000


def generate(csv: Path, records: int) -> None:
    """Captions have Zipf-distributed words, so that they compress about as real ones do."""
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfw")
    words = pa.array(["".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(VOCABULARY)])
    odds = 1 / np.arange(1, VOCABULARY + 1)

    def piece(start: int) -> pa.Table:
        count = min(PIECE, records - start)
        drawn = words.take(rng.choice(VOCABULARY, count * CAPTION_WORDS, p=odds / odds.sum()))
        ends = np.arange(count + 1, dtype=np.int32) * CAPTION_WORDS
        names = enumerate(rng.integers(1 << 62, size=count).tolist(), start)
        columns = [
            [f"images/{row * FOLDERS // records:05}/{name:016x}.jpg" for row, name in names],
            rng.choice([512, 640, 768, 1024, 1280, 1920], count),
            rng.integers(256, 2048, count),
            pc.binary_join(pa.ListArray.from_arrays(ends, drawn), " "),
        ]
        return pa.table(columns, names=FIELDS)

    first = piece(0)
    with pyarrow.csv.CSVWriter(csv, first.schema) as writer:
        for table in itertools.chain([first], map(piece, range(PIECE, records, PIECE))):
            writer.write(table)


def read_records(csv: Path) -> Iterator[dict[str, Any]]:
    for batch in pyarrow.csv.open_csv(csv):
        yield from batch.to_pylist()


def paths_of(batch: Any) -> list[str]:
    """The paths in a RecordBatch, a list of dicts or a list of SCEPTER's lists."""
    if isinstance(batch, pa.RecordBatch):
        return batch["path"].to_pylist()
    return [record["path" if isinstance(record, dict) else 0] for record in batch]


def folders_in(batch: Any) -> int:
    return len({path.split("/")[1] for path in paths_of(batch)})
