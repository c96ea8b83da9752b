"""The pictures: JPEGs of about 100 KB with a label, and how each contender stores and reads them.

Every contender hands the same bytes to `decoded`, in 2 workers, and torch stacks the results.
Imports are local, because contenders have environments of their own.
"""

import io
import os
import random
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contender import MLINDEX_IMPORTS, Contender, Stored, expect

BATCH, WORKERS, SHARDS = 64, 2, 12
WIDTH, HEIGHT, CROP = 512, 384, 224
LEFT, TOP = (WIDTH - CROP) // 2, (HEIGHT - CROP) // 2
KINDS = 32  # Of picture. A grey square in the crop's corner tells them apart.
SHUFFLE_BUFFER = 1000


def shade(label: Any) -> Any:
    return label % KINDS * 8 + 4


def jpeg(kind: int) -> bytes:
    """Blurs with grain, which take 4 bits a pixel, about as ImageNet's photographs do."""
    from PIL import Image

    rng = np.random.default_rng(kind)
    coarse = Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((WIDTH, HEIGHT))) + rng.normal(0, 15, (HEIGHT, WIDTH, 1))
    pixels[TOP : TOP + 16, LEFT : LEFT + 16] = shade(kind)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "jpeg", quality=90
    )
    return file.getvalue()


def decoded(data: bytes, label: int) -> tuple[Any, int]:
    """It crops and does not resize, so that the loader's own cost is as large a share as can be."""
    import torch
    from PIL import Image

    image = Image.open(io.BytesIO(data)).crop((LEFT, TOP, LEFT + CROP, TOP + CROP))
    return torch.from_numpy(np.array(image)), label


def labels_of(batch: Any) -> list[int]:
    """They are checked against the pictures that they came with."""
    images, labels = (tensor.numpy() for tensor in batch)
    expect(images.shape == (len(labels), CROP, CROP, 3), f"A batch has the shape {images.shape}.")
    expect((abs(images[:, 8, 8, 0] - shade(labels)) < 4).all(), "A picture has another's label.")
    return labels.tolist()


def write_files(count: int, folder: Path) -> None:
    kinds = [jpeg(kind) for kind in range(KINDS)]
    for label in range(count):
        (folder / f"{label:07}.jpg").write_bytes(kinds[label % KINDS])


def samples(files: Path | str) -> Iterator[dict[str, Any]]:
    for file in sorted(Path(files).glob("*.jpg")):
        yield {"jpg": file.read_bytes(), "label": int(file.stem)}


def write_tars(source: Path, folder: Path) -> None:
    for shard, files in enumerate(np.array_split(sorted(source.glob("*.jpg")), SHARDS)):
        with tarfile.open(folder / f"{shard:05}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for file in files:
                for kind, data in (("jpg", file.read_bytes()), ("cls", b"%d" % int(file.stem))):
                    member = tarfile.TarInfo(f"{file.stem}.{kind}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def storage_options(url: Path | str) -> dict[str, str] | None:
    return {"endpoint_url": os.environ["S3_ENDPOINT_URL"]} if str(url).startswith("s3:") else None


def index_tars(source: Path | str, target: Path | str) -> None:
    from mlindex import build_index

    build_index(f"{source}/*.tar", target, storage_options=storage_options(source))


def index_files(source: Path, folder: Path) -> None:
    from mlindex import build_index

    lines = [f"{file},{int(file.stem)}\n" for file in sorted(source.glob("*.jpg"))]
    Path("files.csv").write_text("".join(["path,label\n", *lines]))
    build_index("files.csv", folder)


def write_mds(source: Path, folder: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"jpg": "bytes", "label": "int"}) as writer:
        for sample in samples(source):
            writer.write(sample)


def write_chunks(source: Path, folder: Path) -> None:
    import litdata

    # A chunk for each tar. One that two workers share is read by a far slower path.
    options = {"chunk_size": len(os.listdir(source)) // SHARDS, "num_workers": 1, "verbose": False}
    litdata.optimize(partial(samples_of, source), [0], str(folder), **options)


def samples_of(source: Path, _: int) -> Iterator[dict[str, Any]]:
    yield from samples(source)


def from_record(record: dict[str, Any]) -> tuple[Any, int]:
    return decoded(record["__bytes__"], record["label"])


def from_sample(sample: dict[str, Any]) -> tuple[Any, int]:
    return decoded(sample["jpg"], sample["label"])


def from_members(members: dict[str, Any]) -> tuple[Any, int]:
    return decoded(members["jpg"], int(members["cls"]))


def state_of(loader: Any, batches: int) -> Any:
    """WebDataset has no state, so all that it can be told is the number of batches."""
    return loader.state_dict() if hasattr(loader, "state_dict") else batches


def restored(loader: Any, state: Any) -> Any:
    if state is not None:
        loader.load_state_dict(state)
    return loader


def mlindex_loader(url: str, state: Any = None) -> Any:
    from mlindex import Loader, MultiLevelBatchSampler, RecordDataset

    options = storage_options(url)
    sampler = MultiLevelBatchSampler(url, BATCH, endless=False, storage_options=options)
    dataset = RecordDataset(from_record, fetch="path", storage_options=options)
    return restored(Loader(sampler, dataset, num_workers=WORKERS), state)


def webdataset_loader(url: str, batches_done: int = 0) -> Any:
    """Over HTTP, `url` is the shards' signed URLs, with spaces between."""
    import webdataset
    from torch.utils.data import DataLoader

    shards = url.split() if url.startswith("http") else sorted(map(str, Path(url).glob("*.tar")))
    dataset = (
        webdataset.WebDataset(shards, shardshuffle=SHARDS, detshuffle=True, seed=0)
        .shuffle(SHUFFLE_BUFFER, rng=random.Random(0))
        .slice(batches_done * BATCH // WORKERS, None)
        .map(from_members)
    )
    return DataLoader(dataset, BATCH, num_workers=WORKERS)


class Files:
    def __init__(self, folder: str) -> None:
        self.folder, self.names = folder, sorted(os.listdir(folder))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, label: int) -> tuple[Any, int]:
        with open(f"{self.folder}/{self.names[label]}", "rb") as file:
            return decoded(file.read(), label)


def plain_loader(url: str) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(Files(url), BATCH, shuffle=True, num_workers=WORKERS)


def litdata_loader(url: str, state: Any = None) -> Any:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    # Its fast client refuses an endpoint without TLS, and it has no setting for that.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = StreamingDataset(
        url,
        cache_dir=tempfile.mkdtemp(),
        shuffle=True,
        storage_options=storage_options(url),
        transform=from_sample,
        batch_decode=0,
        force_override_state_dict=True,  # Or a state is tied to the cache that it was saved with.
    )
    return restored(StreamingDataLoader(dataset, batch_size=BATCH, num_workers=WORKERS), state)


def streaming_loader(url: str, state: Any = None) -> Any:
    from streaming import StreamingDataLoader, StreamingDataset

    class Decoding(StreamingDataset):
        def __getitem__(self, position: int) -> tuple[Any, int]:
            return from_sample(super().__getitem__(position))

    cache = tempfile.mkdtemp()
    dataset = Decoding(remote=url, local=cache, shuffle=True, batch_size=BATCH)
    # Or both workers inherit the connection that read index.json, and get each other's bytes.
    dataset.streams[0]._downloader.clean_up()
    return restored(StreamingDataLoader(dataset, BATCH, num_workers=WORKERS), state)


FILES = Stored("pictures", "files", write_files)
TARS = Stored("pictures", "tars", write_tars, FILES)
PILLOW = ("torch", "PIL.JpegImagePlugin")
OURS = "`Loader` with `RecordDataset(fetch='path')` and the default `ReadOptions`"
BUFFERED = f"shuffled shards and a buffer of {SHUFFLE_BUFFER:,} in each worker"

FROM_S3 = {
    "mlindex": Contender(
        "mlindex, tars",
        f"{OURS}, with no disk cache. The index is in the bucket too",
        Stored("pictures", "s3-index", index_tars, TARS, is_index=True, in_bucket=True),
        mlindex_loader,
        (*PILLOW, *MLINDEX_IMPORTS, "s3fs"),
    ),
    "webdataset": Contender(
        "WebDataset",
        f"The same tars through `curl`, by URLs signed beforehand, with {BUFFERED}. It has no "
        "state, so it resumes by reading half the epoch again, without decoding",
        TARS,
        webdataset_loader,
        (*PILLOW, "webdataset"),
    ),
    "litdata": Contender(
        "LitData",
        "The JPEGs' bytes in a chunk for each tar, and an empty cache. `batch_decode=0`, its own "
        "choice for images, is faster than the default here. Its shuffle is the default one",
        Stored("pictures", "litdata", write_chunks, FILES, "peers-streaming"),
        litdata_loader,
        (*PILLOW, "litdata", "boto3", "obstore"),
    ),
    "streaming": Contender(
        "MosaicML Streaming",
        "The JPEGs' bytes in MDS shards of 64 MB, the default shuffle, and an empty cache",
        Stored("pictures", "streaming", write_mds, FILES, "peers-streaming"),
        streaming_loader,
        (*PILLOW, "streaming", "boto3"),
    ),
}
FROM_DISK = {
    "mlindex-tars": Contender(
        "mlindex, tars",
        OURS,
        Stored("pictures", "tars-index", index_tars, TARS, is_index=True),
        mlindex_loader,
        (*PILLOW, *MLINDEX_IMPORTS),
    ),
    "dataset": Contender(
        "A plain `Dataset`",
        "`open(path).read()` of loose files, in a `DataLoader` with `shuffle=True`",
        FILES,
        plain_loader,
        PILLOW,
    ),
    "mlindex-files": Contender(
        "mlindex, loose files",
        "The same as from tars, with an index of the files' paths",
        Stored("pictures", "files-index", index_files, FILES, is_index=True),
        mlindex_loader,
        (*PILLOW, *MLINDEX_IMPORTS),
    ),
    "webdataset": Contender(
        "WebDataset",
        f"The same tars, with {BUFFERED}",
        TARS,
        webdataset_loader,
        (*PILLOW, "webdataset"),
        repeated=False,
    ),
}
