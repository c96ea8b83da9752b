"""Measure the CPU time and memory of builds from text, from token files and from a generator.

    python benchmarks/inputs.py WORK_FOLDER [--rows N] [--tokens N] [--against CHECKOUT]

Each build runs in a fresh process, and its least CPU time over the rounds is given. With
`--against`, the builds from text are also run by the mlindex in another checkout.
"""

import argparse
import json
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCUMENT = 1000

# Linux's high-water mark is read here, since `getrusage` would include this script's own.
BUILD = """
import sys, numpy as np, pyarrow as pa, mlindex
def rows(path):
    with open(path, "rb") as file:
        while data := file.read(2 * {document}):
            yield {{"input_ids": np.frombuffer(data, np.uint16)}}
def batches(path):
    schema = pa.schema({{"input_ids": pa.list_(pa.uint16(), {document})}})
    with open(path, "rb") as file:
        while data := file.read(2000 * {document}):
            values = pa.array(np.frombuffer(data, np.uint16))
            yield pa.record_batch([pa.FixedSizeListArray.from_arrays(values, {document})], schema)
def stream(path):
    return pa.RecordBatchReader.from_batches(next(batches(path)).schema, batches(path))
mlindex.build_index({source}, "index", workers=2, {options})
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def write_text(folder: Path, rows: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 9))) for _ in range(3000)]
    captions = [" ".join(rng.choices(words, k=rng.randint(4, 14))) for _ in range(50_000)]
    with (folder / "a.csv").open("w") as table, (folder / "a.jsonl").open("w") as lines:
        table.write("path,width,score,caption\n")
        for n in range(rows):
            path, width, score = f"img/{n:09}.jpg", rng.randint(200, 2000), round(rng.random(), 4)
            caption = rng.choice(captions) + (", in oil" if n % 5 == 0 else "")
            cell = json.dumps(caption) if "," in caption else caption
            table.write(f"{path},{width},{score},{cell}\n")
            lines.write(
                f'{{"path": "{path}", "width": {width}, "score": {score}, "text": "{caption}"}}\n'
            )


def write_tokens(stem: Path, documents: int) -> None:
    """A pair of Megatron's, whose documents all end in the token 0."""
    rng = random.Random(0)
    with stem.with_suffix(".bin").open("wb") as file:
        for _ in range(documents):
            file.write(rng.randbytes(2 * DOCUMENT - 2).replace(b"\0", b"\1") + bytes(2))
    stem.with_suffix(".idx").write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1)
        + struct.pack("<i", DOCUMENT) * documents
        + struct.pack(f"<{documents}q", *range(0, 2 * DOCUMENT * documents, 2 * DOCUMENT))
        + struct.pack(f"<{documents + 1}q", *range(documents + 1))
    )


def build(folder: Path, source: str, options: str, checkout: Path = ROOT) -> tuple[float, float]:
    """A build's CPU seconds and peak megabytes."""
    shutil.rmtree(folder / "index", ignore_errors=True)
    code, before = BUILD.format(source=source, options=options, document=DOCUMENT), os.times()
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    peak = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment)
    return sum(os.times()[2:4]) - sum(before[2:4]), int(peak) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--tokens", type=int, default=400_000_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--against", type=Path)
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    print("| Input | Options | Checkout | CPU seconds | Peak MB |\n|---|---|---|---|---|")

    def report(name: str, source: str, options: str, checkouts: list[Path]) -> None:
        rounds = [
            [build(folder, source, options, c) for c in checkouts] for _ in range(args.rounds)
        ]
        for checkout, results in zip(checkouts, zip(*rounds, strict=True), strict=True):
            seconds, peak = min(results)
            print(f"| {name} | {options} | {checkout.name} | {seconds:.2f} | {peak:.0f} |")

    write_text(folder, args.rows)
    both = [ROOT, args.against.resolve()] if args.against else [ROOT]
    for name in ("a.csv", "a.jsonl") if args.rows else ():
        for options in ("shuffle=False", "shuffle=True"):
            report(f"{args.rows:,} rows in {name}", repr(name), options, both)

    for tokens in (args.tokens // 4, args.tokens) if args.tokens else ():
        write_tokens(folder / "t", tokens // DOCUMENT)
        for name, source, options in [
            ("Megatron's pair", "'t.idx'", ""),
            ("a flat file", "'t.bin'", "format='tokens:uint16', eos=0, "),
            ("a generator of arrays", "rows('t.bin')", ""),
            ("an Arrow stream", "stream('t.bin')", ""),
        ]:
            report(f"{tokens:,} tokens in {name}", source, options + "shuffle=False", [ROOT])


if __name__ == "__main__":
    main()
