"""The requests and bytes of one epoch over pictures in tars of uneven sizes, on MinIO.

    python benchmarks/requests_in_an_epoch.py

It starts `minio`, which must be on the PATH, on loopback, and counts at a relay in front of it, so
the index's requests are included. The ranks run one after another. Bytes are relative to the tars
that are read.
"""

import argparse
import io
import json
import os
import random
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlindex import Index, Loader, MultiLevelBatchSampler, RecordDataset, build_index, update_index
from mlindex.storage import Location

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import servers
from tests.storage.mocks.relay import relay

TAKEN_DOWN = 0.01
WIDTHS = (288, 384, 512, 512, 683, 683, 768, 910)


def tars(pictures: int, size: int) -> Iterator[bytes]:
    """Tars of 100 to 3,000 pictures, which are noise of about `size` bytes, with their sizes."""
    chance, first = random.Random(0), 0
    while first < pictures:
        count, data = min(chance.randint(100, 3000), pictures - first), io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            for number in range(first, first + count):
                member = tarfile.TarInfo(f"{number:08}.jpg")
                member.size = chance.randint(size // 2, size * 3 // 2)
                archive.addfile(member, io.BytesIO(chance.randbytes(member.size)))
                width, score = chance.choice(WIDTHS), round(chance.random(), 3)
                fields = json.dumps({"width": width, "height": 512, "score": score}).encode()
                member = tarfile.TarInfo(f"{number:08}.json")
                member.size = len(fields)
                archive.addfile(member, io.BytesIO(fields))
        first += count
        yield data.getvalue()


def key_of(record: dict[str, Any]) -> str:
    return str(record["key"])


def epoch(url: str, options: dict[str, Any], ranks: int, args: Any, **order: Any) -> int:
    """Load every rank's share, and return the number of pictures."""
    keys = []
    for rank in range(ranks):
        sampler = MultiLevelBatchSampler(
            url,
            args.global_batch // ranks,
            endless=False,
            drop_last=False,
            rank=rank,
            num_replicas=ranks,
            storage_options=options,
            **order,
        )
        dataset = RecordDataset(key_of, fetch="path", storage_options=options)
        for batch in Loader(sampler, dataset, num_workers=args.workers, collate_fn=list):
            keys += batch
    if len(set(keys)) != len(Index.open(url, options)):
        sys.exit("The epoch did not have every picture.")
    return len(keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pictures", type=int, default=100_000)
    parser.add_argument("--bytes", type=int, default=2_000, help="the mean size of a picture")
    parser.add_argument("--global-batch", type=int, default=256)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    with (
        tempfile.TemporaryDirectory() as folder,
        servers.minio(folder) as server,
        relay(server.endpoint) as counter,
    ):
        stored = 0
        for number, data in enumerate(tars(args.pictures, args.bytes)):
            Location.of(f"{server.url}/tars/{number:04}.tar", server.options).write(data)
            stored += len(data)

        def report(name: str, url: str, ranks: int, **order: Any) -> None:
            counter.requests.clear()
            pictures = epoch(
                url, server.options | {"endpoint_url": counter.url}, ranks, args, **order
            )
            requests, moved = len(counter.requests), sum(r.sent for r in counter.requests)
            print(
                f"{name:<28}{requests:>10,}{pictures / requests:>12.1f}{moved / stored:>8.2f}x",
                flush=True,
            )

        print(f"{'':<28}{'Requests':>10}{'Pictures':>12}{'Bytes':>9}")
        inputs, url = f"{server.url}/tars/*.tar", f"{server.url}/index"
        build_index(inputs, f"{url}-in-order", shuffle=False, storage_options=server.options)
        report("shuffle=False", f"{url}-in-order", 1, shuffle=False)
        build_index(inputs, url, storage_options=server.options)
        report("1 rank", url, 1)
        report("8 ranks", url, 8)
        removed = random.Random(0).sample(range(args.pictures), int(args.pictures * TAKEN_DOWN))
        Path(folder, "removed.txt").write_text("".join(f"{number:08}\n" for number in removed))
        update_index(url, exclude={"key": f"{folder}/removed.txt"}, storage_options=server.options)
        report("8 ranks, after a takedown", url, 8)
        copies = Location.of(f"{server.url}/copies", server.options)
        shaping = {"where": "score >= 0.2", "bucket": "aspect", "copy_media": str(copies)}
        build_index(inputs, f"{url}-copied", storage_options=server.options, **shaping)
        stored = sum(file.size for file in copies.files())
        report("buckets, a filter, copied", f"{url}-copied", 1)
        report("the same on 8 ranks", f"{url}-copied", 8)


if __name__ == "__main__":
    main()
