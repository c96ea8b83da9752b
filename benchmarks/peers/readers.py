"""How each contender is set up to yield shuffled batches for ever."""

import importlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet
from workload import FIELDS
from writers import SCEPTER_DELIMITER

Batches = Iterator[Any]


def mlindex_client(url: str) -> None:
    if client := {"http": "aiohttp", "s3": "s3fs"}.get(url.partition("://")[0]):
        importlib.import_module(client)


def mlindex_batches(url: str, size: int, **options: Any) -> Batches:
    from mlindex import MultiLevelBatchSampler

    return iter(MultiLevelBatchSampler(url, size, **options))


def scepter_client(url: str) -> None:
    from scepter.modules.utils.config import Config
    from scepter.modules.utils.file_system import FS

    if url.startswith("http"):
        FS.init_fs_client(Config(cfg_dict={"NAME": "HttpFs"}, load=False), logging.getLogger())


def scepter_batches(url: str, size: int) -> Batches:
    from scepter.modules.data.sampler.sampler import MultiLevelBatchSampler

    options = {"fields": FIELDS, "delimiter": SCEPTER_DELIMITER}
    return iter(MultiLevelBatchSampler(size, f"{url}/index.json", **options))


def as_dicts(columns: list[list[Any]]) -> list[dict[str, Any]]:
    return [
        {"path": path, "width": width, "height": height, "caption": caption}
        for path, width, height, caption in zip(*columns, strict=True)
    ]


def datasets_mapped(url: str, size: int) -> Batches:
    import datasets

    dataset = datasets.load_from_disk(url)
    for epoch in itertools.count():
        for batch in dataset.shuffle(seed=epoch, keep_in_memory=True).iter(size):
            yield as_dicts([batch[field] for field in FIELDS])


def datasets_streaming(url: str, size: int) -> Batches:
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Or each epoch ends with a pause of 5 s.
    files = sorted(map(str, Path(url).glob("*.parquet")))
    dataset = datasets.IterableDataset.from_parquet(files).shuffle(seed=0, buffer_size=10_000)
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        for batch in dataset.iter(size):
            yield as_dicts([batch[field] for field in FIELDS])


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
    workers = len(os.sched_getaffinity(0))
    loader = DataLoader(
        dataset, size, collate_fn=list, num_workers=workers, persistent_workers=True
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def litdata_batches(url: str, size: int, **options: Any) -> Batches:
    from litdata import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(url, shuffle=True, **options)
    loader = StreamingDataLoader(dataset, batch_size=size, collate_fn=list)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def plain_dicts(url: str, size: int) -> Batches:
    table = pyarrow.parquet.read_table(min(Path(url).glob("*.parquet")))
    for batch in itertools.cycle(table.to_batches(size)):
        yield as_dicts([column.to_pylist() for column in batch.columns])


@dataclass(frozen=True)
class Reader:
    label: str
    data: str  # One of `writers.WRITERS`, which also gives the environment.
    batches: Callable[..., Batches]
    imports: tuple[str, ...]
    setup: str
    client: Callable[[str], None] = lambda url: None

    def load(self, url: str) -> None:
        """Import all that reading needs, so that no clock or memory figure includes it."""
        for module in self.imports:
            importlib.import_module(module)
        self.client(url)


def scepter(leaf_rows: int) -> Reader:
    return Reader(
        f"SCEPTER, leaves of {leaf_rows:,}",
        f"scepter-{leaf_rows}",
        scepter_batches,
        ("scepter.modules.data.sampler.sampler", "scepter.modules.utils.file_clients.http_fs"),
        "`MultiLevelBatchSampler` on a two-level index. It yields lists of strings, not dicts",
        scepter_client,
    )


READERS = {
    "mlindex": Reader(
        "mlindex",
        "mlindex",
        mlindex_batches,
        ("mlindex.samplers.records.samplers",),
        "`MultiLevelBatchSampler` and `build_index` with their defaults, no disk cache",
        mlindex_client,
    ),
    "scepter-10000": scepter(10_000),
    "scepter-1000": scepter(1000),
    "datasets-mapped": Reader(
        "datasets, mapped",
        "datasets",
        datasets_mapped,
        ("datasets",),
        "`load_from_disk(...).shuffle().iter(batch_size)`, its columns zipped into dicts",
    ),
    "datasets-streaming": Reader(
        "datasets, streaming",
        "parquet-shards",
        datasets_streaming,
        ("datasets", "torch.utils.data"),
        "Local zstd Parquet shards, `shuffle(buffer_size=10_000).iter(batch_size)`, its columns "
        "zipped into dicts, and its pause of 5 s after each epoch turned off",
    ),
    "grain": Reader(
        "Grain",
        "array-record",
        grain_batches,
        ("grain",),
        "JSON in an uncompressed ArrayRecord with `group_size:1` and its index in memory; "
        "`MapDataset.shuffle`, with no reading threads, as advised for data in memory",
    ),
    "streaming": Reader(
        "MosaicML Streaming",
        "streaming",
        streaming_batches,
        ("streaming",),
        "Local, uncompressed MDS shards of 64 MB, the default shuffle, and a loader worker for "
        "each core. Workers made it faster; shards of 1 MB did not",
    ),
    "litdata": Reader(
        "LitData",
        "litdata",
        litdata_batches,
        ("litdata",),
        "`optimize` into local chunks of 64 MB, and the default shuffle, which keeps windows of "
        "256 records together. Neither two loader workers nor chunks of 1 MB made it faster",
    ),
    "litdata-full": Reader(
        "LitData, full shuffle",
        "litdata",
        partial(litdata_batches, item_shuffle_window="full", batch_decode=0),
        ("litdata",),
        "The same with `item_shuffle_window='full'`, which shuffles each chunk as a whole",
    ),
    "python": Reader(
        "Python making dicts",
        "parquet-shards",
        plain_dicts,
        (),
        "The ceiling: Arrow columns in memory, zipped into dicts, with no reading and no shuffle",
    ),
}
