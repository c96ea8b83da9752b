"""Reading runs and decoding them in other threads, a bounded way ahead of their use."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from mlindex.index.tree import TreeReader
from mlindex.storage import Pool
from mlindex.stream.gather import Gather, HeldBundle
from mlindex.stream.runs import Fetched, Run, fetch_run

T = TypeVar("T")

_CLOSING_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Bundle:
    """Runs of one gather that are decoded and held together, in about `nbytes`."""

    gather: Gather
    runs: Sequence[Run]
    nbytes: int


class ReadAhead:
    """Moves bundles along, in turn: queued, reading, decoding and claimed.

    About `read_ahead` bytes' worth have left the queue, or a run for each reader if that is more,
    and `decode_ahead` of those are decoding. So a new pass, which wants a run for every lane at
    once, comes in bit by bit. A bundle's runs are read in at most `shares` threads.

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
        largest_run: int,
        shares: int,
    ) -> None:
        self.largest_run, self._shares = largest_run, shares
        self._tree, self._readers, self._decoder, self._stopped = tree, readers, decoder, stopped
        self._read_room, self._decode_room = read_ahead, decode_ahead
        self._runs_out = 0
        self._queued: OrderedDict[Bundle, None] = OrderedDict()
        self._reading: OrderedDict[Bundle, list[Future[list[Fetched]]]] = OrderedDict()
        self._decoding: dict[Bundle, Future[HeldBundle]] = {}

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

    def claim(self, bundle: Bundle) -> HeldBundle:
        """The bundle's records. It jumps the queue if need be."""
        if bundle in self._queued:
            self._read(bundle)
        if bundle in self._reading:
            for read in reversed(self._reading[bundle]):  # So that this thread is woken about once.
                self.result(read)
            self._decode(bundle)
        self._read_room += bundle.nbytes
        self._runs_out -= len(bundle.runs)
        self._decode_room += bundle.nbytes
        decoding = self._decoding.pop(bundle)
        self.advance()
        held = self.result(decoding)
        self.advance()  # More reads may have come in the meantime.
        return held

    def submit(self, read: Callable[..., T], *arguments: Any) -> Future[T]:
        """Call `read` in a reader's thread."""
        return self._readers.submit(read, *arguments)

    def result(self, future: Future[T]) -> T:
        """Wait for `future`, unless the producer is stopped first."""
        if not future.done():
            wait([future, self._stopped], return_when=FIRST_COMPLETED)
        if self._stopped.done():
            raise CancelledError
        return future.result()

    def close(self) -> None:
        # A reader that renumbers rows decodes the list of removed ones. It must be out of Arrow
        # before the interpreter exits, but a stalled request must not hold that up.
        reads = [read for b, reads in self._reading.items() if b.gather.row_map for read in reads]
        wait(filter(Future.running, reads), _CLOSING_SECONDS)
        for stage in (self._queued, self._reading, self._decoding):
            stage.clear()

    def _read(self, bundle: Bundle) -> None:
        del self._queued[bundle]
        self._read_room -= bundle.nbytes
        self._runs_out += len(bundle.runs)
        partition, row_map = bundle.gather.partition, bundle.gather.row_map
        each = -(-len(bundle.runs) // self._shares)

        def fetch(runs: Sequence[Run]) -> list[Fetched]:
            return [fetch_run(self._tree, partition, row_map, r, self.largest_run) for r in runs]

        shares = (bundle.runs[first : first + each] for first in range(0, len(bundle.runs), each))
        self._reading[bundle] = [self._readers.submit(fetch, share) for share in shares]

    def _decode(self, bundle: Bundle) -> None:
        reads = self._reading.pop(bundle)
        self._decode_room -= bundle.nbytes

        def decode() -> HeldBundle:
            fetched = [run for read in reads for run in read.result()]
            return bundle.gather.decode(bundle.runs, fetched)

        self._decoding[bundle] = self._decoder.submit(decode)
