"""Whole builds of inputs that could cost far more than their size, at one and ten times the size.

    python benchmarks/growth_inputs.py [CASE ...]

Each build has a process of its own, which ends when it passes the cap on memory or on CPU time.
The status is 1 if one did, or if ten times the size took more than twenty times the CPU.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from memory import peak_mb

MOST_GROWTH = 20
LEAST_SECONDS = 0.1  # A shorter time is mostly noise, and no base for a ratio.
PROMPT = " ".join(f"Rule {n}: answer briefly." for n in range(800))[:20_000]


def repeated_prompt(path: Path, scale: int) -> None:
    rows = 5_000 * scale
    prompts = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [PROMPT])
    table = pa.table({"id": np.arange(rows), "prompt": prompts})
    pq.write_table(table, path, store_schema=False)


def repeated_chat_prompt(path: Path, scale: int) -> None:
    rows = 5_000 * scale
    texts = [PROMPT, *(f"Question {n}" for n in range(rows))]
    turns = np.column_stack([np.zeros(rows), np.arange(1, rows + 1)]).astype(np.int32).ravel()
    messages = pa.StructArray.from_arrays([pa.DictionaryArray.from_arrays(turns, texts)], ["text"])
    chats = pa.ListArray.from_arrays(np.arange(0, 2 * rows + 1, 2, dtype=np.int32), messages)
    pq.write_table(pa.table({"messages": chats}), path, store_schema=False)


def wide_table(scale: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (5_000, 200 * scale))


def columns_csv(path: Path, scale: int) -> None:
    table = wide_table(scale)
    header = ",".join(f"c{n}" for n in range(table.shape[1]))
    np.savetxt(path, table, "%d", ",", header=header, comments="")


def columns_parquet(path: Path, scale: int) -> None:
    pq.write_table(pa.table({f"c{n}": c for n, c in enumerate(wide_table(scale).T)}), path)


def json_keys(path: Path, scale: int) -> None:
    path.write_text("".join(f'{{"k{n}": 1}}\n' for n in range(1_000 * scale - 1)))


def unclosed_quote(path: Path, scale: int) -> None:
    lines = "".join(f"images/{n:07}.jpg,a cat on a mat\n" for n in range(60_000 * scale))
    path.write_text('path,caption\na.jpg,"x, y"\nb.jpg,"x, z"\nc.jpg,"a cat\n' + lines)


# name: (what writes the input, the build's options)
CASES: dict[str, tuple[Callable[[Path, int], None], dict[str, Any]]] = {
    "repeated-prompt": (repeated_prompt, {}),
    "repeated-chat-prompt": (repeated_chat_prompt, {}),
    "columns-csv": (columns_csv, {}),
    "columns-parquet": (columns_parquet, {}),
    "json-keys": (json_keys, {}),
    "json-keys-as-advised": (json_keys, {"records": "*"}),
    "unclosed-quote": (unclosed_quote, {}),
}


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def build(case: str, path: str, cap_mb: int, cap_seconds: int) -> None:
    """Build in this process, and print the outcome, CPU seconds and peak megabytes as JSON."""
    from mlindex import ManifestError, build_index

    build_index([{"warm": 1}], f"{path}-warm")  # Imports are no part of the cost.
    start = cpu_seconds()

    def finish(outcome: str) -> None:
        print(json.dumps([outcome, cpu_seconds() - start, peak_mb()]), flush=True)
        os._exit(0)

    def watch() -> None:
        while peak_mb() < cap_mb and cpu_seconds() - start < cap_seconds:
            time.sleep(0.05)
        finish("over the cap")

    threading.Thread(target=watch, daemon=True).start()
    try:
        build_index(path, f"{path}-index", **CASES[case][1])
    except ManifestError:
        finish("refused")
    finish("built")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--cap-mb", type=int, default=500)
    parser.add_argument("--cap-seconds", type=int, default=60)
    parser.add_argument("--build", metavar="FILE", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.build:
        build(args.cases[0], args.build, args.cap_mb, args.cap_seconds)
    failed = False
    print("| Case | Size | Input | Outcome | CPU | Peak memory |\n|---|---|---|---|---|---|")
    for case in args.cases or CASES:
        times = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "input")
                CASES[case][0](path, scale)
                caps = [f"--cap-mb={args.cap_mb}", f"--cap-seconds={args.cap_seconds}"]
                command = [sys.executable, __file__, case, f"--build={path}", *caps]
                outcome, seconds, peak = json.loads(subprocess.check_output(command))
                size = f"{path.stat().st_size / 1e6:.2f} MB"
            print(f"| {case} | {scale}x | {size} | {outcome} | {seconds:.2f} s | {peak:.0f} MB |")
            times.append(max(seconds, LEAST_SECONDS))
            failed |= outcome == "over the cap"
        failed |= times[1] > MOST_GROWTH * times[0]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
