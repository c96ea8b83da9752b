"""The thread that plans chunks, reads ahead for them and gathers them."""

import itertools
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

from mlindex.errors import MlindexError
from mlindex.index.arrays import int_array
from mlindex.index.records import SEED
from mlindex.index.tree import TreeReader
from mlindex.order.draws import Draws, draw
from mlindex.order.hashing import Ints
from mlindex.order.phase import PartitionName, Phase
from mlindex.storage import Pool, Traffic
from mlindex.storage.disk_cache import DiskCache
from mlindex.storage.pool import THREAD_PREFIX
from mlindex.stream.cache import RunCache
from mlindex.stream.chunk import Chunk, Step, steps_of
from mlindex.stream.gather import Gather
from mlindex.stream.read_ahead import ReadAhead
from mlindex.stream.runs import RunFinder
from mlindex.stream.seeds import seeds
from mlindex.stream.stream import CHUNKS_HELD, CHUNKS_READY, MemoryLimits, Stream

# A chunk is large enough that its slice of each run is worth the call.
_CHUNK_RUNS = 24  # As many records as that many runs have.
_CHUNK_GROWTH = 4  # From one step, so that the first batch waits for nothing else.
_CHUNKS_AHEAD = {True: 3, False: 4}  # By whether the store is local.
_LOCAL_THREADS = 4
# With mix="record", slots that share a lane drift this many steps apart at most, in practice.
_DRIFT_STEPS = 128


Feed = Stream


class _Plan(NamedTuple):
    number: int
    phase: Phase
    steps: list[Step]
    origins: Ints
    gathers: list[Gather]


class Producer:
    """Makes the chunks of steps `start` to `stop`, a few ahead of `take`, until it is closed."""

    def __init__(self, stream: Stream, start: int, stop: int | None, traffic: Traffic) -> None:
        self._stream, options = stream, stream.options
        self.process = os.getpid()
        folder = stream.folder.reconnected(options.retry_policy, traffic)
        self._connection = folder.connection
        local = self._connection.is_local
        limits = MemoryLimits.of(options.memory_bytes)
        self._ahead = _CHUNKS_AHEAD[local]
        self._chunk_bytes = limits.chunks // CHUNKS_HELD
        disk = DiskCache(options.cache_dir, options.cache_bytes) if options.cache_dir else None
        self._tree = TreeReader(folder, limits.branches, disk_cache=disk)
        self._readers = Pool(
            min(_LOCAL_THREADS, options.concurrency) if local else options.concurrency
        )
        self._worker = Pool(1)  # For long calls into Arrow, which need no GIL: decoding, copying.
        self._stopped: Future[None] = Future()
        self._read_ahead = ReadAhead(
            self._tree,
            self._readers,
            self._worker,
            self._stopped,
            read_ahead=self._ahead * self._chunk_bytes,
            decode_ahead=self._chunk_bytes,
        )
        self._cache = RunCache(self._read_ahead, limits.runs)
        self._ready: queue.SimpleQueue[Future[Chunk] | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(CHUNKS_READY)
        self._thread = threading.Thread(
            target=self._run, args=(start, stop), name=f"{THREAD_PREFIX}producer", daemon=True
        )
        self._thread.start()

    @property
    def cached_bytes(self) -> int:
        return self._cache.nbytes + self._tree.cached_bytes

    @property
    def overflowed(self) -> bool:
        """Whether the budget has forced out a run that a lane was still reading."""
        return self._cache.overflowed

    def take(self) -> Chunk:
        chunk = self._ready.get()
        self._room.release()
        if isinstance(chunk, BaseException):
            raise chunk
        return chunk.result()

    def close(self) -> None:
        """Stop at once. Requests in flight are abandoned, and their threads end with them."""
        if self.process != os.getpid() or self._stopped.done():
            return
        if threading.current_thread().name.startswith(THREAD_PREFIX):
            # The garbage collector can call from a thread that the producer is waiting for.
            threading.Thread(target=self.close, daemon=False).start()
            return
        self._stopped.set_result(None)
        self._connection.closing.set()
        self._room.release()
        self._ready.put(MlindexError("This iterator was closed, as the interpreter is exiting."))
        # A daemon thread that is inside Arrow when the interpreter exits would abort the process.
        self._thread.join()

    def _run(self, start: int, stop: int | None) -> None:
        try:
            self._produce(self._plans(start, stop))
        except BaseException as error:
            self._ready.put(error)
        finally:
            self._readers.shutdown()
            self._worker.shutdown(wait=True, cancel_futures=False)  # It may owe the last chunk.
            self._read_ahead.clear()
            self._cache.keep_only(())

    def _produce(self, upcoming: Iterator[_Plan]) -> None:
        plans: deque[_Plan] = deque()
        requested = -1  # The last plan whose runs have all been asked for.

        def look_ahead(count: int) -> None:
            nonlocal requested
            plans.extend(itertools.islice(upcoming, count - len(plans)))
            for plan in plans:
                if plan.number > requested:
                    if not all(self._cache.prefetch(g, plan.number) for g in plan.gathers):
                        return
                    requested = plan.number

        look_ahead(1)
        phase = None
        while plans:
            if plans[0].phase is not phase:
                phase = plans[0].phase
                wanted = {t.name for plan in plans for t in plan.phase.tracks if t.weight}
                self._cache.keep_only([self._stream.partitions[name] for name in wanted])
            plan = plans.popleft()
            chunk = self._gathered(plan)
            self._room.acquire()
            if self._stopped.done():
                return
            self._ready.put(chunk)
            # Planning holds the GIL, so the first batch gets little of it to compete with.
            if not plan.number:
                wait([chunk])
            look_ahead(self._ahead if plan.number else 1)

    def _plans(self, step: int, stop: int | None) -> Iterator[_Plan]:
        stream, most, phase, limit = self._stream, 1, None, 1
        finders = defaultdict[PartitionName, RunFinder](RunFinder)
        for number in itertools.count():
            if step == stop:
                return
            current, _ = stream.timeline.phase_at(step)
            if current is not phase:
                phase, limit = current, self._steps_per_chunk(current)
            most = min(most, limit, limit if stop is None else stop - step)
            draws = draw(stream.timeline, step, most, stream.share)
            # The limit is for average steps, and these may all fall on a source of large records.
            while len(draws.sizes) > 1 and self._bytes_of(draws) > 2 * self._chunk_bytes:
                draws = draw(stream.timeline, step, len(draws.sizes) // 2, stream.share)
            gathers = [
                Gather(stream.partitions[pick.track.name], pick, finders[pick.track.name])
                for pick in draws.picks
            ]
            steps = steps_of(draws.sizes, draws.origins, draws.padded)
            yield _Plan(number, current, steps, draws.origins, gathers)
            step += len(draws.sizes)
            most *= _CHUNK_GROWTH

    def _bytes_of(self, draws: Draws) -> float:
        partitions = self._stream.partitions
        return sum(len(p.positions) * partitions[p.track.name].row_bytes for p in draws.picks)

    def _steps_per_chunk(self, phase: Phase) -> int:
        tracks = [track for track in phase.tracks if track.weight]
        total = sum(track.weight for track in tracks)
        runs = nbytes = 0.0  # What an average step takes.
        for track in tracks:
            records = track.weight / total * track.batch / self._stream.share.num_replicas
            runs += records / track.run_rows
            nbytes += records * self._stream.partition_of(track).row_bytes
        return max(1, int(min(_CHUNK_RUNS / runs, self._chunk_bytes / nbytes)))

    def _gathered(self, plan: _Plan) -> Future[Chunk]:
        drift = _DRIFT_STEPS if plan.phase.rules.mix == "record" else 0
        pieces = []
        for gather in plan.gathers:
            # A run is finished once all lanes have had two turns without it.
            steps = 2 * -(-gather.order.lanes // gather.track.batch) + drift
            horizon = steps * gather.track.batch // self._stream.share.num_replicas
            pieces.append(self._cache.collect(gather, plan.number, horizon))
        partitions = [gather.partition for gather in plan.gathers]

        def copied() -> Chunk:
            parts = [each.copied() for each in pieces]
            for n, (track, order, passes, positions) in enumerate(g.pick for g in plan.gathers):
                if partitions[n].maker.with_seed:
                    rows = order.rows_at(passes, positions)
                    found = seeds(plan.phase.rules.seed, track.name, passes, rows)
                    parts[n] = parts[n].append_column(SEED, int_array(found))
            return Chunk(plan.steps, plan.origins, partitions, parts)

        return self._worker.submit(copied)
