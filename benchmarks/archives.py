"""What it costs to index tar shards, and to read media by ranges.

    python benchmarks/archives.py indexing   # Beside WebDataset's iterating the same shards.
    python benchmarks/archives.py traffic    # Bytes and requests of an epoch over HTTP.
    python benchmarks/archives.py growth     # From 100,000 small members to --members.

The shards are img2dataset's: a 100 KB JPEG, a JSON object and a caption for each key, written by
WebDataset. `growth` puts all members in one tar or zip, with each key's two half the archive apart,
and needs 1.5 kB of disk for a member. All reads come from the page cache. How fast pictures come
out of the shards is measured by `scripts/benchmark --only pictures`.
"""

import argparse
import io
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

from mlindex import MultiLevelBatchSampler, RecordDataset, build_index

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests import servers

SHARDS, PER_SHARD, ROUNDS = 8, 1000, 5


def jpegs(count: int) -> list[bytes]:
    """Noise, which comes to about 100 KB."""
    found = []
    for seed in range(count):
        pixels, data = np.random.default_rng(seed).integers(0, 256, (410, 410, 3)), io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(data, "jpeg")
        found.append(data.getvalue())
    return found


def write_shards(folder: Path, shards: int) -> list[str]:
    pictures, paths = jpegs(20), [f"{folder}/{number:05}.tar" for number in range(shards)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for position in range(PER_SHARD):
                key, caption = f"{number:05}{position:04}", f"noise, seen for time {position}"
                details = {"url": f"https://example.com/{key}.jpg", "key": key, "caption": caption}
                details |= {"status": "success", "error_message": None, "width": 410, "height": 410}
                picture = pictures[position % len(pictures)]
                writer.write({"__key__": key, "jpg": picture, "json": details, "txt": caption})
    return paths


def timed(cases: dict[str, Callable[[], object]], rounds: int) -> dict[str, tuple[float, float]]:
    """Each case's median seconds on the clock and of CPU, with its children's. They take turns."""
    times = {name: list[tuple[float, float]]() for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            wall, cpu = time.perf_counter(), sum(os.times()[:4])
            case()
            times[name].append((time.perf_counter() - wall, sum(os.times()[:4]) - cpu))
    return {
        name: (statistics.median(w for w, _ in pairs), statistics.median(c for _, c in pairs))
        for name, pairs in times.items()
    }


def indexing(folder: Path, _: int) -> None:
    paths, records = write_shards(folder, SHARDS), SHARDS * PER_SHARD

    def iterate() -> None:
        assert sum(1 for _ in webdataset.WebDataset(paths, shardshuffle=False)) == records

    def index(workers: int | None) -> None:
        assert len(build_index(paths, folder / "i", overwrite=True, workers=workers)) == records

    cases = {
        "WebDataset iterates, without decoding": iterate,
        "mlindex indexes, one worker": lambda: index(1),
        f"mlindex indexes, {os.cpu_count()} workers": lambda: index(None),
    }
    for name, (wall, cpu) in timed(cases, ROUNDS).items():
        print(f"{name:<40}{wall:>7.2f} s{records / wall:>9,.0f} records/s{cpu:>7.2f} s of CPU")


def traffic(folder: Path, _: int) -> None:
    size = sum(map(os.path.getsize, write_shards(folder, 2)))
    with servers.http_server(folder) as server:
        build_index(f"{server.url}/{{00000..00001}}.tar", folder / "index")
        sent = sum(request.sent for request in server.requests)
        print(f"Build: {sent / size:.4f} times the shards' bytes, {len(server.requests)} requests")
        server.requests.clear()
        dataset = RecordDataset(lambda record: len(record["__bytes__"]), fetch="path")
        sampler = MultiLevelBatchSampler(f"{server.url}/index", 64, endless=False)
        used = [length for batch in sampler for length in dataset.__getitems__(batch)]
        sent = sum(request.sent for request in server.requests)
        print(
            f"Epoch: {sent / sum(used):.4f} times the JPEGs' bytes (with the index's), "
            f"{len(server.requests):,} requests for {len(used):,} records of "
            f"{statistics.mean(used):,.0f} bytes"
        )


def write_small_tar(path: Path, members: int) -> None:
    """One header is patched for each member, as `tarfile` would take longer than the build."""
    with path.open("wb") as file:
        for extension in ("jpg", "txt"):
            info = tarfile.TarInfo(f"{0:09}.{extension}")
            info.size = 9
            header = info.tobuf(tarfile.USTAR_FORMAT)
            checksum = int(header[148:154], 8) - sum(header[:9])
            for number in range(members // 2):
                key = b"%09d" % number
                file.write(key + header[9:148] + b"%06o" % (checksum + sum(key)) + header[154:])
                file.write(key.ljust(tarfile.BLOCKSIZE, b"\0"))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def write_small_zip(path: Path, members: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for extension in ("jpg", "txt"):
            for number in range(members // 2):
                archive.writestr(f"{number:09}.{extension}", f"{number:09}")


def growth(folder: Path, most: int) -> None:
    # A zip's list of members is held in memory, so it stops a step earlier.
    kinds = (("a.tar", write_small_tar, most), ("a.zip", write_small_zip, most // 10))
    for name, write, last in kinds:
        members = 100_000
        while members <= last:
            write(folder / name, members)
            records, cpu, peak = build_alone(folder / name, folder / "index")
            assert records == members // 2
            print(
                f"{name}{members:>12,} members{cpu:>8.1f} s of CPU{cpu / members * 1e6:>6.0f} µs "
                f"each{peak:>7.0f} MiB at the peak",
                flush=True,
            )
            members *= 10


def build_alone(archive: Path, index: Path) -> tuple[int, float, float]:
    """The records, CPU seconds and peak MiB of a build in a process of its own."""
    code = (
        "import memory, mlindex, sys\n"
        "index = mlindex.build_index(*sys.argv[1:], workers=1, overwrite=True)\n"
        "print(len(index), memory.peak_mb() * 1e6 / 2**20)"
    )
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-c", code, archive, index]
    records, peak = subprocess.check_output(command, cwd=Path(__file__).parent).split()
    return int(records), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, float(peak)


def main() -> None:
    parts = {part.__name__: part for part in (indexing, traffic, growth)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--members", type=float, default=1e7, help="the most, for growth")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[args.part](Path(folder), int(args.members))


if __name__ == "__main__":
    main()
