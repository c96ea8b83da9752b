"""The records: path, width, height and caption, and how each contender stores and reads them.

A reader yields shuffled batches for ever. Imports are local, because contenders have environments
of their own.
"""

import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from contender import MLINDEX_IMPORTS, STRETCHES, Contender, Stored, expect, for_ever
from pictures import storage_options

Batches = Iterator[Any]

BATCH, WORKERS = 256, 2
FIELDS = ["path", "width", "height", "caption"]
WIDTHS = [512, 640, 768, 1024, 1280, 1920]
VOCABULARY, CAPTION_WORDS, PIECE = 20_000, 15, 250_000
CSV_FILE, JSONL_FILE, PARQUET_FILE = "records.csv", "records.jsonl", "records.parquet"
SCEPTER_DELIMITER = "#;#"


def write_csv(records: int, folder: Path) -> None:
    """About 150 bytes a record. Words are Zipf-distributed, so they compress as real ones do."""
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
            [f"images/{row * STRETCHES // records:05}/{name:016x}.jpg" for row, name in names],
            rng.choice(WIDTHS, count),
            rng.integers(256, 2048, count),
            pc.binary_join(pa.ListArray.from_arrays(ends, drawn), " "),
        ]
        return pa.table(columns, names=FIELDS)

    first = piece(0)
    with pyarrow.csv.CSVWriter(folder / CSV_FILE, first.schema) as writer:
        for table in itertools.chain([first], map(piece, range(PIECE, records, PIECE))):
            writer.write(table)


def read_records(csv: Path) -> Iterator[dict[str, Any]]:
    for batch in pyarrow.csv.open_csv(csv):
        yield from batch.to_pylist()


def count(batch: Any) -> int:
    return len(batch["path"] if isinstance(batch, Mapping) else batch)


def paths_of(batch: Any) -> list[str]:
    """Of a batch in any contender's form. It must have every field of every record."""
    if isinstance(batch, pa.RecordBatch):
        batch = batch.to_pydict()
    if isinstance(batch, Mapping):
        rows = list(zip(*(batch[field] for field in FIELDS), strict=True))
    else:
        rows = [[row[f] for f in FIELDS] if isinstance(row, dict) else row[:4] for row in batch]
    for path, width, height, caption in rows:
        whole = path.endswith(".jpg") and len(caption.split()) == CAPTION_WORDS
        expect(whole and int(width) in WIDTHS and int(height) >= 256, f"{path} is not as stored.")
    return [row[0] for row in rows]


def stretches(batch: Any) -> list[int]:
    return [int(path.split("/")[1]) for path in paths_of(batch)]


def write_jsonl(source: Path, folder: Path) -> None:
    with (folder / JSONL_FILE).open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in read_records(source / CSV_FILE))


def write_parquet(source: Path, folder: Path) -> None:
    """One file, with pyarrow's default settings."""
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(source / CSV_FILE), folder / PARQUET_FILE)


def write_index(source: Path, folder: Path) -> None:
    from mlindex import build_index

    build_index(source / CSV_FILE, folder)


def write_parquet_shards(source: Path, folder: Path) -> None:
    reader = pyarrow.csv.open_csv(source / CSV_FILE, pyarrow.csv.ReadOptions(block_size=16 << 20))
    for number, batch in enumerate(reader):
        target = folder / f"{number:05}.parquet"
        pyarrow.parquet.write_table(pa.table(batch), target, compression="zstd")


def write_scepter(source: Path, folder: Path, leaf_rows: int) -> None:
    rows = read_records(source / CSV_FILE)
    lines = (SCEPTER_DELIMITER.join(map(str, record.values())) for record in rows)
    (folder / "leaves").mkdir()
    leaves: list[str] = []
    while leaf := list(itertools.islice(lines, leaf_rows)):
        leaves.append(f"leaves/{len(leaves):06}.txt")
        (folder / leaves[-1]).write_text("\n".join(leaf))
    (folder / "index.json").write_text(json.dumps({"index_level": 2, "list": leaves}))


def write_datasets(source: Path, folder: Path) -> None:
    import datasets

    datasets.Dataset.from_csv(str(source / CSV_FILE)).save_to_disk(folder)


def write_array_record(source: Path, folder: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(folder / "all.array_record"), "group_size:1,uncompressed")
    for record in read_records(source / CSV_FILE):
        writer.write(json.dumps(record).encode())
    writer.close()


def write_mds(source: Path, folder: Path) -> None:
    from streaming import MDSWriter

    columns = {"path": "str", "width": "int", "height": "int", "caption": "str"}
    with MDSWriter(out=str(folder), columns=columns) as writer:
        for record in read_records(source / CSV_FILE):
            writer.write(record)


def write_chunks(source: Path, folder: Path) -> None:
    import litdata

    options = {"chunk_bytes": "64MB", "num_workers": 1, "verbose": False}
    litdata.optimize(read_records, [source / CSV_FILE], str(folder), **options)


def mlindex_sampler(url: str, size: int, **options: Any) -> Any:
    from mlindex import MultiLevelBatchSampler

    return MultiLevelBatchSampler(url, size, storage_options=storage_options(url), **options)


def sampler_batches(url: str, size: int, **options: Any) -> Batches:
    return iter(mlindex_sampler(url, size, **options))


def loader_batches(url: str, size: int, workers: int = 0, **options: Any) -> Batches:
    from mlindex import Loader

    return iter(Loader(mlindex_sampler(url, size, **options), num_workers=workers))


def dataloader_batches(url: str, size: int) -> Batches:
    from torch.utils.data import DataLoader

    from mlindex import RecordDataset

    sampler = mlindex_sampler(url, size)
    return iter(DataLoader(RecordDataset(), batch_sampler=sampler, num_workers=WORKERS))


def scepter_batches(url: str, size: int) -> Batches:
    from scepter.modules.data.sampler.sampler import MultiLevelBatchSampler
    from scepter.modules.utils.config import Config
    from scepter.modules.utils.file_system import FS

    if url.startswith("http"):
        FS.init_fs_client(Config(cfg_dict={"NAME": "HttpFs"}, load=False), logging.getLogger())
    options = {"fields": FIELDS, "delimiter": SCEPTER_DELIMITER}
    return iter(MultiLevelBatchSampler(size, f"{url}/index.json", **options))


def as_columns(batch: pa.Table | dict[str, list[Any]]) -> dict[str, Any]:
    """What `record_format="torch"` gives: numbers as tensors, and text as lists."""
    import torch

    numbers = {field: torch.from_numpy(np.array(batch[field])) for field in ("width", "height")}
    if isinstance(batch, dict):
        return batch | numbers
    return numbers | {field: batch[field].to_pylist() for field in ("path", "caption")}


def datasets_mapped(url: str, size: int) -> Batches:
    import datasets

    dataset = datasets.load_from_disk(url).with_format("arrow")
    for epoch in itertools.count():
        yield from map(as_columns, dataset.shuffle(seed=epoch, keep_in_memory=True).iter(size))


def datasets_streaming(url: str, size: int, form: str | None = None) -> Batches:
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Or each epoch ends with a pause of 5 s.
    files = sorted(map(str, Path(url).glob("*.parquet")))
    dataset = datasets.IterableDataset.from_parquet(files).shuffle(seed=0, buffer_size=10_000)
    dataset = dataset.with_format(form) if form else dataset
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        yield from map(as_columns, dataset.iter(size))


def grain_batches(url: str, size: int) -> Batches:
    import grain

    index = {"index_storage_option": "in_memory"}
    source = grain.sources.ArrayRecordDataSource(f"{url}/all.array_record", index)
    dataset = grain.MapDataset.source(source).shuffle(seed=0).repeat().map(json.loads)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(dataset.batch(size, batch_fn=list).to_iter_dataset(options))


def streaming_batches(url: str, size: int) -> Batches:
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    dataset = StreamingDataset(local=url, shuffle=True, batch_size=size)
    options = {"collate_fn": list, "num_workers": WORKERS, "persistent_workers": True}
    return for_ever(DataLoader(dataset, size, **options))


def litdata_batches(url: str, size: int) -> Batches:
    from litdata import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(url, shuffle=True)
    return for_ever(StreamingDataLoader(dataset, batch_size=size, collate_fn=list))


CSV = Stored("records", "csv", write_csv)
JSONL = Stored("records", "jsonl", write_jsonl, CSV)
INDEX = Stored("records", "index", write_index, CSV, is_index=True)
PARQUET = Stored("records", "parquet", write_parquet, CSV)
SHARDS = Stored("records", "shards", write_parquet_shards, CSV, "peers")
CHUNKS = Stored("records", "litdata", write_chunks, CSV, "peers-streaming")


def ours(label: str, setup: str, batches: Any, repeated: bool = False, **options: Any) -> Contender:
    return Contender(label, setup, INDEX, partial(batches, **options), MLINDEX_IMPORTS, repeated)


def scepter(leaf_rows: int, repeated: bool) -> Contender:
    write = partial(write_scepter, leaf_rows=leaf_rows)
    return Contender(
        f"SCEPTER, leaves of {leaf_rows:,}",
        "`MultiLevelBatchSampler` on a two-level index. It yields lists of strings",
        Stored("records", f"scepter-{leaf_rows}", write, CSV, "peers"),
        scepter_batches,
        ("scepter.modules.data.sampler.sampler", "scepter.modules.utils.file_clients.http_fs"),
        repeated,
    )


TENSORS = "`Loader` with `record_format='torch'`: numbers as tensors, and text as lists"
COLLATED = "`Loader` with its defaults, which collates dicts into the same tensors and lists"

FROM_DISK = {
    "mlindex": replace(
        ours("mlindex", TENSORS, loader_batches, True, record_format="torch"), reads_in_waves=True
    ),
    "datasets-arrow": Contender(
        "datasets, streaming Arrow",
        "Local zstd Parquet shards, `shuffle(buffer_size=10_000).with_format('arrow')`, and each "
        "batch made into the same tensors and lists. Its pause of 5 s after an epoch is turned off",
        SHARDS,
        partial(datasets_streaming, form="arrow"),
        ("datasets", "torch.utils.data"),
        reads_in_waves=True,
    ),
    "datasets-streaming": Contender(
        "datasets, streaming",
        "The same without `with_format`, so that it makes each record a dict on the way",
        SHARDS,
        datasets_streaming,
        ("datasets", "torch.utils.data"),
    ),
    "scepter-1000": scepter(1000, repeated=True),
    "datasets-mapped": Contender(
        "datasets, mapped",
        "`load_from_disk(...).shuffle()`, and Arrow batches made into the same tensors and lists",
        Stored("records", "datasets", write_datasets, CSV, "peers"),
        datasets_mapped,
        ("datasets", "torch"),
        repeated=False,
    ),
    "litdata": Contender(
        "LitData",
        "`optimize` into local chunks of 64 MB, and the default shuffle, which keeps windows of "
        "256 records together. It yields lists of dicts",
        CHUNKS,
        litdata_batches,
        ("litdata",),
        repeated=False,
    ),
    "grain": Contender(
        "Grain",
        "JSON in an uncompressed ArrayRecord with `group_size:1` and its index in memory, and "
        "`MapDataset.shuffle` with no reading threads, as advised for data in memory. It yields "
        "lists of dicts",
        Stored("records", "array-record", write_array_record, CSV, "peers"),
        grain_batches,
        ("grain",),
        repeated=False,
    ),
    "streaming": Contender(
        "MosaicML Streaming",
        "Local, uncompressed MDS shards of 64 MB and the default shuffle. It has 2 workers, which "
        "make it faster, and yields lists of dicts",
        Stored("records", "streaming", write_mds, CSV, "peers-streaming"),
        streaming_batches,
        ("streaming",),
        repeated=False,
    ),
    "mlindex-dicts": ours("mlindex, collating dicts", COLLATED, loader_batches),
    "mlindex-sampler": ours(
        "mlindex, the bare sampler", "`MultiLevelBatchSampler`: lists of dicts", sampler_batches
    ),
}
THROUGH_WORKERS = {
    "mlindex": ours(
        "mlindex", TENSORS, loader_batches, True, workers=WORKERS, record_format="torch"
    ),
    "dataloader": ours(
        "A plain `DataLoader`",
        "`DataLoader(RecordDataset(), batch_sampler=sampler, num_workers=2)` on mlindex's dicts",
        dataloader_batches,
        True,
    ),
}
OVER_HTTP = {
    "mlindex": replace(FROM_DISK["mlindex"], imports=(*MLINDEX_IMPORTS, "aiohttp"), repeated=False),
    "scepter-1000": scepter(1000, repeated=False),
}
FROM_S3 = {"mlindex": replace(OVER_HTTP["mlindex"], imports=(*MLINDEX_IMPORTS, "s3fs"))}
COVERED = {
    name: replace(FROM_DISK[name], repeated=False)
    for name in ("mlindex", "datasets-arrow", "scepter-1000", "litdata", "grain", "streaming")
}
