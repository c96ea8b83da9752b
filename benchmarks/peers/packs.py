"""The tokens: documents joined and cut into packs, and how each contender stores and reads them.

A reader yields shuffled int64 tensors of [batch, 2,048] for ever. Imports are local, because
contenders have environments of their own.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from contender import MLINDEX_IMPORTS, STRETCHES, Contender, Stored, expect, for_ever

Batches = Iterator[Any]

BATCH, LENGTH, WORKERS = 32, 2048, 2
VOCABULARY = 50_257
MARK_EVERY = 512  # Such a token is VOCABULARY plus its stretch, which tells where a pack is stored.
PIECE = 2048 * LENGTH
TOKENS_FILE = "tokens.bin"


def write_tokens(packs: int, folder: Path) -> None:
    """Zipf-distributed ids, as uint16."""
    rng, total = np.random.default_rng(0), packs * LENGTH
    with (folder / TOKENS_FILE).open("wb") as file:
        for start in range(0, total, PIECE):
            stop = min(total, start + PIECE)
            ids = (VOCABULARY ** rng.random(stop - start)).astype(np.uint16)
            ids[::MARK_EVERY] = VOCABULARY + np.arange(start, stop, MARK_EVERY) * STRETCHES // total
            file.write(ids.tobytes())


def mapped(source: Path | str) -> Any:
    return np.asarray(np.memmap(Path(source, TOKENS_FILE), np.uint16, "r"))


def documents(source: Path) -> Iterator[pa.ListArray]:
    """The tokens in pieces, each cut into documents of 1,000 tokens on average."""
    rng, tokens = np.random.default_rng(0), mapped(source)
    for start in range(0, len(tokens), PIECE):
        ids = tokens[start : start + PIECE]
        ends = np.unique([0, *rng.integers(len(ids), size=len(ids) // 1000), len(ids)])
        yield pa.ListArray.from_arrays(ends.astype(np.int32), ids)


def count(batch: Any) -> int:
    return batch.numel()


def stretches(batch: Any) -> list[int]:
    form = f"{batch.dtype} {list(batch.shape[1:])}"
    expect(form == f"torch.int64 [{LENGTH}]", f"A pack is {form}.")
    marks = (batch >= VOCABULARY).sum(1)
    expect(marks.median() == LENGTH // MARK_EVERY, "The packs are not as stored.")
    return (batch.amax(1) - VOCABULARY).tolist()


def write_index(source: Path, folder: Path) -> None:
    from mlindex import build_index

    schema = pa.schema({"input_ids": pa.list_(pa.uint16())})
    with pyarrow.parquet.ParquetWriter("documents.parquet", schema) as writer:
        for piece in documents(source):
            writer.write_table(pa.table([piece], schema=schema))
    build_index("documents.parquet", folder, pack=f"input_ids:{LENGTH}")


def each_document(source: Path, _: int) -> Iterator[Any]:
    for piece in documents(source):
        yield from np.split(piece.values.to_numpy(), piece.offsets.to_numpy()[1:-1])


def write_chunks(source: Path, folder: Path) -> None:
    import litdata

    litdata.optimize(
        partial(each_document, source),
        [0],
        str(folder),
        chunk_size=LENGTH * 8192,
        item_loader=litdata.TokensLoader(),
        num_workers=1,
        verbose=False,
    )


def write_datasets(source: Path, folder: Path) -> None:
    import datasets

    column = pa.FixedSizeListArray.from_arrays(mapped(source), LENGTH)
    datasets.Dataset(pa.table({"input_ids": column})).save_to_disk(folder)


def write_datasets_with_lengths(source: Path, folder: Path) -> None:
    """With the lengths of each pack's pieces of documents, which `position_ids` follow from."""
    import datasets

    tokens = mapped(source)
    ends = np.concatenate([np.diff(piece.offsets) for piece in documents(source)]).cumsum()
    edges = np.arange(0, len(tokens) + 1, LENGTH)
    cuts = np.union1d(edges, ends)
    offsets, lengths = cuts.searchsorted(edges).astype(np.int32), np.diff(cuts).astype(np.int32)
    columns = {
        "input_ids": pa.FixedSizeListArray.from_arrays(tokens, LENGTH),
        "seq_lens": pa.ListArray.from_arrays(offsets, lengths),
    }
    datasets.Dataset(pa.table(columns)).save_to_disk(folder)


def as_tensor(ids: Any) -> Any:
    import torch

    return torch.from_numpy(ids.astype(np.int64).reshape(-1, LENGTH))


def from_arrow(table: pa.Table) -> Any:
    return as_tensor(table["input_ids"].combine_chunks().flatten().to_numpy())


def from_arrow_with_positions(table: pa.Table) -> Any:
    lengths = table["seq_lens"].combine_chunks().flatten().to_numpy()
    starts = ((lengths.cumsum() - lengths) % LENGTH).astype(np.uint16).repeat(lengths)
    position_ids = as_tensor(np.arange(LENGTH, dtype=np.uint16) - starts.reshape(-1, LENGTH))
    expect(len(position_ids) == len(table), "The pieces do not fill the packs.")
    return from_arrow(table)


def stacked(packs: list[Any]) -> Any:
    return as_tensor(np.stack(packs))


def mlindex_batches(url: str, size: int, **options: Any) -> Batches:
    from mlindex import Loader, MultiLevelBatchSampler

    sampler = MultiLevelBatchSampler(url, size, record_format="torch", **options)
    return map(itemgetter("input_ids"), Loader(sampler))


def litdata_batches(url: str, size: int) -> Batches:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    dataset = StreamingDataset(url, item_loader=TokensLoader(LENGTH), shuffle=True, drop_last=True)
    return for_ever(StreamingDataLoader(dataset, batch_size=size, collate_fn=stacked))


def datasets_batches(url: str, size: int, convert: Any = from_arrow) -> Batches:
    import datasets

    dataset = datasets.load_from_disk(url).with_format("arrow")
    for epoch in itertools.count():
        yield from map(convert, dataset.shuffle(seed=epoch, keep_in_memory=True).iter(size))


def memmap_batches(url: str, size: int) -> Batches:
    packs = mapped(url).reshape(-1, LENGTH)
    for epoch in itertools.count():
        order = np.random.default_rng(epoch).permutation(len(packs))
        for start in range(0, len(order), size):
            yield as_tensor(packs[order[start : start + size]])


TOKENS = Stored("packs", "tokens", write_tokens)
INDEX = Stored("packs", "index", write_index, TOKENS, is_index=True)
CHUNKS = Stored("packs", "litdata", write_chunks, TOKENS, "peers-streaming")
ARROW = Stored("packs", "datasets", write_datasets, TOKENS, "peers")
WITH_LENGTHS = Stored("packs", "datasets-lengths", write_datasets_with_lengths, TOKENS, "peers")

FROM_DISK = {
    "mlindex": Contender(
        "mlindex",
        "Built with `--pack input_ids:2048`. `Loader` with `record_format='torch'` and "
        "`columns=['input_ids']`. It also makes `position_ids`",
        INDEX,
        partial(mlindex_batches, columns=["input_ids"]),
        MLINDEX_IMPORTS,
    ),
    "litdata": Contender(
        "LitData",
        "`TokensLoader` on uint16 in chunks of 8,192 packs, and the default shuffle. It is "
        "slower with workers",
        CHUNKS,
        litdata_batches,
        ("litdata",),
    ),
    "datasets": Contender(
        "datasets",
        "Packs as fixed-size lists of uint16, `load_from_disk(...).shuffle()`, and Arrow batches "
        "made into tensors, which is faster than `with_format('torch')` and than workers",
        ARROW,
        datasets_batches,
        ("datasets", "torch"),
    ),
    "datasets-positions": Contender(
        "datasets, with position_ids",
        "The same, with the lengths of each pack's documents, of which NumPy makes `position_ids`",
        WITH_LENGTHS,
        partial(datasets_batches, convert=from_arrow_with_positions),
        ("datasets", "torch"),
    ),
    "memmap": Contender(
        "NumPy memmap",
        "The ceiling: rows of one uint16 file, in a random order",
        TOKENS,
        memmap_batches,
        ("torch",),
        repeated=False,
    ),
}
