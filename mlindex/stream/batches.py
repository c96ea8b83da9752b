"""The caller's side of the stream: batches, one a step."""

import os
import time
import weakref
from collections import Counter
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from typing import Any

from mlindex.errors import warn
from mlindex.storage import Traffic
from mlindex.stream.producer import Producer
from mlindex.stream.stream import Stream


@dataclass
class Usage:
    """What a sampler's streams have done, all together."""

    records: Counter[str] = field(default_factory=Counter)
    traffic: Traffic = field(default_factory=Traffic)
    wait_seconds: float = 0.0
    warned: bool = False
    producer: Producer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()

    def report(self) -> dict[str, Any]:
        return {
            "records": dict(sorted(self.records.items())),
            **asdict(self.traffic),
            "cached_bytes": self.producer.cached_bytes if self.producer else 0,
            "wait_seconds": self.wait_seconds,
        }


class _Lifetime:
    """Something for a finalizer to watch."""


def batches(
    stream: Stream,
    step: int,
    stop: int | None,
    usage: Usage,
    *,
    record_format: str = "dict",
    arrow: bool = False,
) -> Generator[Any, None, None]:
    """The batches from `step` up to `stop`. Threads run from the first until this is dropped."""
    while step != stop:
        producer = usage.producer = Producer(stream, step, stop, usage.traffic)
        lifetime = _Lifetime()
        close = weakref.finalize(lifetime, producer.close)  # This also runs at exit.
        try:
            # A forked child has no threads, so it starts a producer of its own.
            while step != stop and producer.process == os.getpid():
                began = time.perf_counter()
                chunk = producer.take()
                usage.wait_seconds += time.perf_counter() - began
                if producer.overflowed and not usage.warned:
                    usage.warned = True
                    warn(
                        "The lanes need more than "
                        f"memory_bytes={stream.options.memory_bytes:,}, so blocks are read more "
                        "than once. Raise it in ReadOptions; `mlindex plan` says how much they "
                        "need."
                    )
                sources = [partition.source.name for partition in chunk.partitions]
                made = chunk.batches(
                    "arrow" if arrow else record_format,
                    mixed=stream.timeline.rules.mix == "record",
                    may_pad=stream.may_pad,
                )
                for (size, origin, _), batch in zip(chunk.steps, made, strict=True):
                    if isinstance(origin, int):
                        usage.records[sources[origin]] += size
                    else:
                        usage.records.update(map(sources.__getitem__, origin))
                    step += 1
                    yield batch
        finally:
            close()
            if usage.producer is producer:
                usage.producer = None
