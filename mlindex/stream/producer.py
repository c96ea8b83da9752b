"""The thread that reads ahead for the planned chunks and gathers them."""

import atexit
import contextlib
import itertools
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from typing import NamedTuple

from mlindex.errors import MlindexError
from mlindex.index.node import Branch, Node
from mlindex.index.tree import TreeReader
from mlindex.storage import Pool, Traffic
from mlindex.storage.pool import THREAD_PREFIX
from mlindex.stream.blocks import BlockCache
from mlindex.stream.cache import Cached, RunCache
from mlindex.stream.chunk import Chunk, full_chunk, mended_chunks
from mlindex.stream.gather import Plan, plans
from mlindex.stream.read_ahead import ReadAhead
from mlindex.stream.stream import CHUNKS_HELD, CHUNKS_READY, Stream

_CHUNKS_AHEAD = 3
_LOCAL_THREADS = 4
# With mix="record", a lane near the edge of a rank's part comes back to it within so many steps.
_DRIFT_STEPS = 128

_running: set["Producer"] = set()


class Kept(NamedTuple):
    """What a producer held when it ended, for the next one of the same sampler."""

    bundles: Sequence[Cached]
    branches: Mapping[Node, Branch]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for part in (self.bundles, self.branches.values()) for each in part)


class Producer:
    """Makes the chunks of some steps, a few ahead of `take`, from `start` until it is closed.

    `kept` is done when its thread has ended its work.
    """

    # An iterator that lives until the interpreter exits is closed when this module is empty.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, stream: Stream, traffic: Traffic) -> None:
        self._stream, options = stream, stream.options
        self.process = os.getpid()
        self.kept: Future[Kept] = Future()
        folder = stream.folder.reconnected(options.retry_policy, traffic)
        self._connection = folder.connection
        threads = options.threads(folder)
        quick = self._connection.is_local and threads <= _LOCAL_THREADS
        limits = stream.limits(options.memory_bytes)
        self._chunk_bytes = limits.chunks // CHUNKS_HELD
        self._tree = TreeReader(folder, limits.branches, disk_cache=options.disk_cache())
        self._readers = Pool(threads)
        self._decoder = Pool(1)
        self._stopped: Future[None] = Future()
        self._read_ahead = ReadAhead(
            self._tree,
            self._readers,
            self._decoder,
            self._stopped,
            read_ahead=_CHUNKS_AHEAD * self._chunk_bytes,
            decode_ahead=2 * self._chunk_bytes,
            largest_run=limits.largest_run,
            shares=1 if quick else threads,  # On a fast disk they would only fight for the GIL.
        )
        self._runs = runs = RunCache(self._read_ahead, limits.runs, self._chunk_bytes)
        self._blocks = BlockCache(self._tree, self._read_ahead, lambda: limits.runs - runs.nbytes)
        self._ready: queue.SimpleQueue[Chunk | BaseException] = queue.SimpleQueue()
        # A semaphore, but one whose lock Ctrl-C cannot leave held.
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(CHUNKS_READY):
            self._room.put(None)

    @property
    def cached_bytes(self) -> int:
        if self.process == os.getpid() and self.kept.done():
            return self.kept.result().nbytes
        return self._runs.nbytes + self._blocks.nbytes + self._tree.cached_bytes

    @property
    def overflowed(self) -> bool:
        """Whether the budget has forced out a run or a block that a lane was still reading."""
        return self._runs.overflowed or self._blocks.overflowed

    @property
    def is_closed(self) -> bool:
        """Whether `kept` is done or soon will be. In a forked child it may never be."""
        return self.process == os.getpid() and self._stopped.done()

    def start(self, step: int, stop: int | None, earlier: Future[Kept] | None) -> None:
        """Begin at `step`, with what an `earlier` producer has kept."""
        upcoming = plans(self._stream, step, stop, self._chunk_bytes)
        name = f"{THREAD_PREFIX}producer"
        # In a list that the thread empties, as a thread holds its arguments until it ends.
        arguments = upcoming, [earlier] if earlier else []
        threading.Thread(target=self._run, args=arguments, name=name, daemon=True).start()

    def take(self) -> Chunk:
        chunk = self._ready.get()
        self._room.put(None)
        if isinstance(chunk, BaseException):
            raise chunk
        return chunk

    def close(self) -> None:
        """Tell the threads to end, and do not wait. Requests in flight are abandoned."""
        if self._is_finalizing() or self.process != os.getpid():
            return
        if threading.current_thread().name.startswith(THREAD_PREFIX):
            # The garbage collector can call from a thread that holds one of the locks below.
            threading.Thread(target=self.close, daemon=False).start()
            return
        with contextlib.suppress(InvalidStateError):  # It may be closed twice.
            self._stopped.set_result(None)
        self._connection.closing.set()
        self._readers.shutdown()
        self._room.put(None)
        self._ready.put(MlindexError("This iterator was closed, as the interpreter is exiting."))

    def _run(self, upcoming: Iterator[Plan], earlier: list[Future[Kept]]) -> None:
        _running.add(self)
        try:
            if earlier:
                self._inherit(earlier.pop().result())
            self._produce(upcoming)
        except BaseException as error:
            # After a close, nobody would take it, and its traceback would keep this producer alive.
            if not self._stopped.done():
                self._ready.put(error)
        finally:
            self._readers.shutdown()
            self._decoder.shutdown(wait=True)
            self._read_ahead.close()
            self._blocks.clear()
            self.kept.set_result(Kept(self._runs.hand_over(), self._tree.branches()))
            _running.discard(self)

    def _inherit(self, kept: Kept) -> None:
        self._runs.inherit(kept.bundles)
        for node, branch in kept.branches.items():
            self._tree.keep(node, branch)

    def _produce(self, upcoming: Iterator[Plan]) -> None:
        planned: deque[Plan] = deque()
        requested = -1  # The last plan whose runs have all been asked for.

        def look_ahead(count: int) -> None:
            nonlocal requested
            planned.extend(itertools.islice(upcoming, count - len(planned)))
            for plan in planned:
                if plan.number > requested:
                    if not all(self._runs.prefetch(g, plan.number) for g in plan.gathers):
                        return
                    requested = plan.number

        look_ahead(1)
        phase = None
        while planned:
            if planned[0].draws.phase is not phase:
                phase = planned[0].draws.phase
                tracks = (track for plan in planned for track in plan.draws.phase.tracks)
                self._runs.keep_only({track.name for track in tracks if track.weight})
            plan = planned.popleft()
            for chunk in self._chunks(plan):
                self._room.get()
                if self._stopped.done():
                    return
                self._ready.put(chunk)
            look_ahead(_CHUNKS_AHEAD if plan.number else 1)

    def _chunks(self, plan: Plan) -> Iterable[Chunk]:
        drift = _DRIFT_STEPS if plan.draws.phase.rules.mix == "record" else 0
        pieces, ranks = [], self._stream.share.num_replicas
        for gather in plan.gathers:
            # A run is dropped once all lanes have had two turns without it.
            slots = gather.track.batch // ranks
            turn = -(-gather.order.lanes // gather.track.batch) * slots
            horizon = 2 * turn + drift * slots
            pieces.append(self._runs.collect(gather, plan.number, turn, horizon))
        self._blocks.trim()
        if all(each.holes is None for each in pieces):
            return [full_chunk(plan, pieces)]
        return mended_chunks(plan, pieces, self._blocks, self._chunk_bytes)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside Arrow when the interpreter exits would abort the process."""
    ours = [producer for producer in _running.copy() if producer.process == os.getpid()]
    for producer in ours:
        producer.close()
    wait([producer.kept for producer in ours])
