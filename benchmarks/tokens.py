"""How full packs are, and how fast they are made. `scripts/benchmark --only tokens` reads them.

    python benchmarks/tokens.py [fill] [build] [memory] [--tokenizer gpt2]

The text is the source code and documentation that is installed with this Python, a file for each
document, so that lengths and words are real ones. Without --tokenizer, a BPE of 32,768 tokens is
trained on it. Each build runs in a new process. It needs tokenizers and psutil, and `memory`
takes about ten minutes of CPU.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import resource
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from mlindex import Index, build_index
from mlindex.stages.encoder import find_tokenizer

PARTS = ("fill", "build", "memory")
TEXTS_AT_ONCE = 1000  # As in `datasets.Dataset.map(batched=True)`.


def installed_texts(size: float) -> Iterator[str]:
    """About `size` bytes of files under 64 KB, in a random order, repeated if they run out."""
    homes = {sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")}
    kinds = (".py", ".md", ".rst", ".txt")
    files = sorted({f for home in homes for f in Path(home).rglob("*") if f.suffix in kinds})
    random.Random(0).shuffle(files)
    for file in itertools.cycle(files):
        if size <= 0:
            return
        if file.is_file() and 0 < file.stat().st_size < 65_536:
            size -= file.stat().st_size
            yield file.read_text("utf-8", "replace")


def write_corpus(file: Path, megabytes: float) -> Path:
    texts = installed_texts(megabytes * 1e6)
    with pq.ParquetWriter(file, pa.schema({"text": pa.string()})) as writer:
        while some := list(itertools.islice(texts, TEXTS_AT_ONCE)):
            writer.write_table(pa.table({"text": some}))
    return file


def train_tokenizer(file: Path) -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=32_768,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(installed_texts(8e6), trainer)
    tokenizer.save(str(file))
    return str(file)


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """What `function` returns in a new process, and the peak megabytes of that and its children."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future, peak = pool.submit(function, *arguments), 0
        while not future.done():
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
        return future.result(), peak / 1e6


def clocks() -> np.ndarray[Any, Any]:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return np.array([time.perf_counter(), sum(one.ru_utime + one.ru_stime for one in usages)])


def encode_only(corpus: Path, name: str, method: str) -> tuple[int, float, float]:
    """Tokens, seconds and CPU seconds of the library alone, on texts that are in memory already."""
    tokenizer = Tokenizer.from_buffer(find_tokenizer(name, None).definition)
    texts, tokens = pq.read_table(corpus)["text"].to_pylist(), 0
    start = clocks()
    for first in range(0, len(texts), TEXTS_AT_ONCE):
        tokens += sum(map(len, getattr(tokenizer, method)(texts[first : first + TEXTS_AT_ONCE])))
    return tokens, *(clocks() - start)


def build(corpus: Path, name: str, output: Path) -> tuple[int, float, float]:
    """The same for a whole build: reading, tokenizing, shuffling, packing and writing."""
    start = clocks()
    index = build_index(
        corpus, output, tokenize={"text": name}, shuffle=True, pack="input_ids:2048", overwrite=True
    )
    took = clocks() - start
    return tokens_in(index), *took


def tokens_in(index: Index) -> int:
    return pc.sum(pc.list_flatten(index.to_arrow(columns=["seq_lens"])["seq_lens"])).as_py()


def compare_builds(corpus: Path, name: str, folder: Path) -> None:
    print(f"{'':<28}{'tokens/s':>12}{'per CPU s':>12}{'peak MB':>10}")
    for label, *call in [
        ("encode_batch", encode_only, corpus, name, "encode_batch"),
        ("encode_batch_fast", encode_only, corpus, name, "encode_batch_fast"),
        ("mlindex, the whole build", build, corpus, name, folder / "built"),
    ]:
        (tokens, seconds, cpu), peak = isolated(*call)
        print(f"{label:<28}{tokens / seconds:>12,.0f}{tokens / cpu:>12,.0f}{peak:>10,.0f}")


def compare_memory(name: str, folder: Path, megabytes: float) -> None:
    """Both sizes keep a few cores busy, so the peaks should be alike."""
    for size in (5 * megabytes, 20 * megabytes):
        corpus = write_corpus(folder / "large.parquet", size)
        (tokens, _, cpu), peak = isolated(build, corpus, name, folder / "large")
        print(
            f"{size:,.0f} MB of text, {tokens:,} tokens: {cpu:,.0f} CPU s, {peak:,.0f} MB at most"
        )


def compare_fill(documents: Index, folder: Path) -> None:
    for length, mode in itertools.product((2048, 8192), ("", ",whole")):
        fitting = [f"len(input_ids)<={length}"] if mode else []
        source = build_index(documents.url, folder / "fitting", where=fitting, overwrite=True)
        spec = f"input_ids:{length}{mode}"
        index = build_index(source.url, folder / "packs", pack=spec, overwrite=True)
        full = tokens_in(index) / (length * len(index))
        print(f"{spec:<22}{len(source):>8,} documents{len(index):>8,} packs{full:>9.2%} full")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"among {', '.join(PARTS)}")
    parser.add_argument("--tokenizer", help="a name or a file")
    parser.add_argument("--megabytes", type=float, default=40, help="of text (default: 40)")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part: {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        name = args.tokenizer or train_tokenizer(folder / "bpe.json")
        corpus = write_corpus(folder / "corpus.parquet", args.megabytes)
        if "build" in args.parts:
            compare_builds(corpus, name, folder)
        if "memory" in args.parts:
            compare_memory(name, folder, args.megabytes)
        if "fill" in args.parts:
            documents = build_index(corpus, folder / "documents", tokenize={"text": name})
            compare_fill(documents, folder)


if __name__ == "__main__":
    main()
