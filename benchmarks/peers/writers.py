"""Each contender's stored form of the CSV. Imports are local, as each has its own environment."""

import itertools
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
from workload import read_records

SCEPTER_DELIMITER = "#;#"


def mlindex_index(csv: Path, folder: Path) -> None:
    from mlindex import build_index

    build_index(csv, folder)


def duckdb_parquet(csv: Path, folder: Path) -> None:
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.read_csv(str(csv)).write_parquet(str(folder / "all.parquet"), compression="zstd")


def pyarrow_parquet(csv: Path, folder: Path) -> None:
    reader = pyarrow.csv.open_csv(csv, pyarrow.csv.ReadOptions(block_size=8 << 20))
    target = folder / "all.parquet"
    with pyarrow.parquet.ParquetWriter(target, reader.schema, compression="zstd") as writer:
        for batch in reader:
            writer.write(batch)


def parquet_shards(csv: Path, folder: Path) -> None:
    reader = pyarrow.csv.open_csv(csv, pyarrow.csv.ReadOptions(block_size=16 << 20))
    for number, batch in enumerate(reader):
        table = pyarrow.table(batch)
        pyarrow.parquet.write_table(table, folder / f"{number:05}.parquet", compression="zstd")


def scepter_index(csv: Path, folder: Path, leaf_rows: int) -> None:
    lines = (SCEPTER_DELIMITER.join(map(str, record.values())) for record in read_records(csv))
    (folder / "leaves").mkdir()
    leaves: list[str] = []
    while leaf := list(itertools.islice(lines, leaf_rows)):
        leaves.append(f"leaves/{len(leaves):06}.txt")
        (folder / leaves[-1]).write_text("\n".join(leaf))
    (folder / "index.json").write_text(json.dumps({"index_level": 2, "list": leaves}))


def datasets_arrow(csv: Path, folder: Path) -> None:
    import datasets

    datasets.Dataset.from_csv(str(csv)).save_to_disk(folder)


def array_record(csv: Path, folder: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(folder / "all.array_record"), "group_size:1,uncompressed")
    for record in read_records(csv):
        writer.write(json.dumps(record).encode())
    writer.close()


def mds(csv: Path, folder: Path, seconds: float = math.inf) -> int:
    """Stops after `seconds`, and tells how many records it wrote."""
    from streaming import MDSWriter

    columns = {"path": "str", "width": "int", "height": "int", "caption": "str"}
    deadline = time.perf_counter() + seconds
    with MDSWriter(out=str(folder), columns=columns) as writer:
        for count, record in enumerate(read_records(csv), 1):
            writer.write(record)
            if count % 1000 == 0 and time.perf_counter() > deadline:
                break
    return count


def litdata_chunks(csv: Path, folder: Path) -> None:
    import litdata

    litdata.optimize(
        read_records, [csv], str(folder), chunk_bytes="64MB", num_workers=1, verbose=False
    )


@dataclass(frozen=True)
class Writer:
    environment: str
    write: Callable[..., int | None]
    imports: tuple[str, ...] = ()  # Done before the clock starts.


WRITERS = {
    "mlindex": Writer("mlindex", mlindex_index, ("mlindex.builder.build",)),
    "duckdb": Writer("peers", duckdb_parquet, ("duckdb",)),
    "pyarrow": Writer("peers", pyarrow_parquet),
    "parquet-shards": Writer("peers", parquet_shards),
    "scepter-10000": Writer("peers", partial(scepter_index, leaf_rows=10_000)),
    "scepter-1000": Writer("peers", partial(scepter_index, leaf_rows=1000)),
    "datasets": Writer("peers", datasets_arrow),
    "array-record": Writer("peers", array_record),
    "streaming": Writer("peers-streaming", mds, ("streaming",)),
    "litdata": Writer("peers-streaming", litdata_chunks),
}
