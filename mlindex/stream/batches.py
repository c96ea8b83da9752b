"""The caller's side of the stream: batches, one a step."""

import _thread
import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mlindex.errors import warn
from mlindex.order.hashing import Ints
from mlindex.storage import Traffic
from mlindex.stream.chunk import Chunk
from mlindex.stream.packs import WHOLE_PACKS, SeqLens
from mlindex.stream.producer import Producer
from mlindex.stream.stream import Stream

_INTERRUPT_DELAY = 0.05


@dataclass
class _Tally:
    """A chunk's first `handed_out` records, of which `counted` have been counted."""

    sources: list[str]
    origins: Ints
    counted: int = 0
    handed_out: int = 0

    def add_to(self, records: Counter[str]) -> None:
        start, self.counted = self.counted, self.handed_out
        counts = np.bincount(self.origins[start : self.counted]).tolist()
        for source, count in zip(self.sources, counts, strict=False):
            records[source] += count


@dataclass
class Usage:
    """What a sampler's streams have done, all together, and what they hold.

    `producer` is the latest. Once it is closed, it stays here for the sake of what it has `kept`.
    """

    records: Counter[str] = field(default_factory=Counter)
    tally: _Tally | None = None  # Of the latest chunk, which `records` may not yet include.
    traffic: Traffic = field(default_factory=Traffic)
    wait_seconds: float = 0.0
    warned: bool = False
    may_pad: bool = False  # It stays set, so that batches of columns keep their keys.
    producer: Producer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()

    def follow(self, tally: _Tally | None) -> None:
        if self.tally:
            self.tally.add_to(self.records)
        self.tally = tally

    def report(self) -> dict[str, Any]:
        self.follow(self.tally)
        return {
            "records": dict(sorted((+self.records).items())),
            **asdict(self.traffic),
            "cached_bytes": self.producer.cached_bytes if self.producer else 0,
            "wait_seconds": self.wait_seconds,
        }


def batches(
    stream: Stream,
    step: int,
    stop: int | None,
    usage: Usage,
    *,
    record_format: str = "dict",
    seq_lens: SeqLens = WHOLE_PACKS,
    skip_padding: bool = False,
) -> Generator[Any, None, None]:
    """The batches from `step` up to `stop`. Threads run from the first until this is dropped.

    If it is dropped before `stop`, `usage` keeps what was cached for the next call. So all streams
    that share a `usage` must have the same index, seed and records. With `skip_padding`, a step
    that is only padding gives None.
    """
    mixed = stream.timeline.rules.mix == "record"
    usage.may_pad = may_pad = usage.may_pad or stream.may_pad(step)
    while step != stop:
        earlier, producer = usage.producer, Producer(stream, usage.traffic)
        dropped = False
        try:
            producer.start(step, stop, earlier.kept if earlier and earlier.is_closed else None)
            usage.producer, earlier = producer, None
            # A forked child has no threads, so it starts a producer of its own.
            while step != stop and producer.process == os.getpid():
                chunk = _next_chunk(producer, usage, stream.options.memory_bytes)
                made = _batches_of(chunk, step, seq_lens, record_format, mixed, may_pad)
                tally = _Tally([one.source.name for one in chunk.partitions], chunk.origins)
                for (size, origin, _, padded), batch in zip(chunk.steps, made, strict=True):
                    if usage.tally is not tally:
                        usage.follow(tally)
                    tally.handed_out += size
                    if padded and skip_padding:
                        batch = None
                        usage.records[tally.sources[origin]] -= size
                    step += 1
                    if step == stop and usage.producer is producer:
                        usage.producer = None
                    yield batch
        except GeneratorExit:
            dropped = True
            raise
        finally:
            try:
                producer.close()
            except KeyboardInterrupt:
                producer.close()
                if not dropped:
                    raise
                # Python ignores what a dropped generator raises, so Ctrl-C is sent again after it.
                threading.Timer(_INTERRUPT_DELAY, _thread.interrupt_main).start()


def _batches_of(
    chunk: Chunk, first: int, seq_lens: SeqLens, record_format: str, mixed: bool, may_pad: bool
) -> Iterator[Any]:
    """The batches of a chunk that begins at step `first`. Each length cuts it anew."""
    stop = first + len(chunk.steps)
    changes = [step for step in seq_lens.starts if first < step < stop]
    return itertools.chain.from_iterable(
        itertools.islice(
            chunk.batches(record_format, seq_lens.at(start), mixed=mixed, may_pad=may_pad),
            start - first,
            end - first,
        )
        for start, end in itertools.pairwise([first, *changes, stop])
    )


def _next_chunk(producer: Producer, usage: Usage, memory_bytes: int) -> Chunk:
    began = time.perf_counter()
    chunk = producer.take()
    usage.wait_seconds += time.perf_counter() - began
    if producer.overflowed and not usage.warned:
        usage.warned = True
        warn(
            f"The lanes need more than memory_bytes={memory_bytes:,}, so blocks are read more "
            "than once. Raise it in ReadOptions; `mlindex plan` says how much they need."
        )
    return chunk
