"""Reading runs and decoding them in other threads, a bounded way ahead of their use."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from mlindex.index.tree import Span, TreeReader, decode_spans
from mlindex.storage import Pool
from mlindex.stream.gather import Gather
from mlindex.stream.runs import Run

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Bundle:
    """Runs of one gather that are decoded together. `nbytes` estimates their decoded size."""

    gather: Gather
    runs: Sequence[Run]
    nbytes: int


class ReadAhead:
    """Moves bundles along, in turn: queued, reading, decoding and claimed.

    About `read_ahead` bytes' worth have left the queue, or a run for each reader if that is more,
    and `decode_ahead` of those are decoding. So a new pass, which wants a run for every lane at
    once, comes in bit by bit.

    Only the producer thread calls it. Completing `stopped` ends any wait.
    """

    def __init__(
        self,
        tree: TreeReader,
        readers: Pool,
        decoder: Executor,
        stopped: Future[Any],
        *,
        read_ahead: int,
        decode_ahead: int,
    ) -> None:
        self._tree, self._readers, self._decoder, self._stopped = tree, readers, decoder, stopped
        self._read_room, self._decode_room = read_ahead, decode_ahead
        self._runs_out = 0
        self._queued: OrderedDict[Bundle, None] = OrderedDict()
        self._reading: OrderedDict[Bundle, list[Future[list[Span]]]] = OrderedDict()
        self._decoding: dict[Bundle, Future[list[pa.RecordBatch]]] = {}

    def queue(self, bundle: Bundle) -> None:
        self._queued[bundle] = None
        self.advance()

    def advance(self) -> None:
        """Start what there is room for. The decoder gets nothing that it would have to wait for."""
        while self._queued and (self._read_room > 0 or self._runs_out < self._readers.size):
            self._read(next(iter(self._queued)))
        while self._reading and self._decode_room > 0:
            bundle, reads = next(iter(self._reading.items()))
            if not all(read.done() for read in reads):
                break
            self._decode(bundle)

    def claim(self, bundle: Bundle) -> list[pa.RecordBatch]:
        """The bundle's runs, as they are stored. It jumps the queue if need be."""
        if bundle in self._queued:
            self._read(bundle)
        if bundle in self._reading:
            for read in reversed(self._reading[bundle]):  # So that this thread is woken about once.
                self._await(read)
            self._decode(bundle)
        self._read_room += bundle.nbytes
        self._runs_out -= len(bundle.runs)
        self._decode_room += bundle.nbytes
        decoding = self._decoding.pop(bundle)
        self.advance()
        batches = self._await(decoding)
        self.advance()  # More reads may have come in the meantime.
        return batches

    def clear(self) -> None:
        for stage in (self._queued, self._reading, self._decoding):
            stage.clear()

    def _read(self, bundle: Bundle) -> None:
        del self._queued[bundle]
        self._read_room -= bundle.nbytes
        self._runs_out += len(bundle.runs)
        top, each = bundle.gather.partition.meta.top, -(-len(bundle.runs) // self._readers.size)

        def fetch(runs: Sequence[Run]) -> list[Span]:
            return [self._tree.fetch(top, run.start, run.stop) for run in runs]

        shares = (bundle.runs[first : first + each] for first in range(0, len(bundle.runs), each))
        self._reading[bundle] = [self._readers.submit(fetch, share) for share in shares]

    def _decode(self, bundle: Bundle) -> None:
        reads, schema = self._reading.pop(bundle), bundle.gather.partition.source.schema
        self._decode_room -= bundle.nbytes
        self._decoding[bundle] = self._decoder.submit(
            lambda: decode_spans(schema, [span for read in reads for span in read.result()])
        )

    def _await(self, future: Future[T]) -> T:
        if not future.done():
            wait([future, self._stopped], return_when=FIRST_COMPLETED)
        if self._stopped.done():
            raise CancelledError
        return future.result()
