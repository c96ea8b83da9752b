"""The sampler of an index's records, without torch. The public classes and the commands use it."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from mlindex.errors import ArgumentError, StateError, unknown, warn, whole_number
from mlindex.index.index import Index, internals
from mlindex.order.phase import Epoch, Mix, PartitionName, Rules, Track
from mlindex.order.timeline import Stages, Timeline
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.layout import Layout, check_mixable
from mlindex.samplers.records.shares import BatchSize, Blend, plan_stages
from mlindex.samplers.records.state import SavedPhases, differences, load_timeline
from mlindex.samplers.stepped import SteppedSampler, require_same
from mlindex.stream.batches import Usage, batches
from mlindex.stream.options import ReadOptions
from mlindex.stream.producer import Feed


class IndexSampler(SteppedSampler[Any]):
    """Yields one rank's batches of `index`: lists of dicts, or RecordBatches if `arrow`."""

    _state_kind = "index"
    _saved: tuple[int, SavedPhases] | None  # The last state's number of phases, and their JSON.

    def __init__(
        self,
        index: Index,
        batch_size: BatchSize,
        ranks: Ranks,
        rules: Rules,
        blend: Blend,
        layout: Layout,
        read: ReadOptions,
        *,
        arrow: bool = False,
    ) -> None:
        super().__init__(ranks)
        self.index, self.batch_size = index, batch_size
        self.seed = whole_number("seed", rules.seed, None)
        self._layout, self._arrow, self._usage = layout, arrow, Usage()
        rules = _checked(rules, blend)._replace(seed=ranks.stream_seed(self.seed))
        folder, root = internals(index)
        size = ranks.share.num_replicas
        self._stages = plan_stages(root.sources, blend, batch_size, size, read.lanes, rules)
        drawn = {track.source for tracks in self._stages.values() for track in tracks}
        layout.check([source for source in root.sources if source.name in drawn])
        self._adopt(Feed(folder, {}, Timeline.of(rules, self._stages), ranks.share, read), 0, {})
        if rules.drop_last:
            self._check_dropped()

    def stats(self) -> dict[str, Any]:
        """What this rank has drawn and read since the sampler was made.

        `records` (per source), `requests`, `retries`, `bytes_read`, `cached_bytes` (held now) and
        `wait_seconds` (spent in `next()` waiting for the read-ahead).
        """
        return self._usage.report()

    def _items_from(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        return batches(self._feed, step, stop, self._usage, arrow=self._arrow)

    def _epoch_at(self, step: int) -> Epoch | None:
        timeline = self._feed.timeline
        return None if timeline.rules.endless else timeline.epoch_at(step)

    def _epoch_start(self, number: int) -> int:
        return self._feed.timeline.numbered_epoch(number).start

    def _largest_step(self) -> int:
        return self._largest_batch

    def _settings(self) -> dict[str, Any]:
        rules = self._feed.timeline.rules
        ranks = {"num_replicas": self.num_replicas} if rules.mix == "rank" else {}
        return rules._asdict() | {"seed": self.seed} | ranks

    def _state(self, step: int) -> dict[str, Any]:
        phases = self._feed.timeline.before(step)
        if self._saved is None or self._saved[0] != len(phases):
            self._saved = len(phases), SavedPhases(phases)
        return self._settings() | self._saved[1].fresh()

    def _restore(self, state: Mapping[str, Any], step: int) -> None:
        require_same(state, **self._settings())
        saved = load_timeline(state, self._feed.timeline.rules)
        timeline = saved.continued(step, self._stages)
        last = saved.phases[-1]
        wrong = differences(last.tracks, *internals(self.index))
        # A source that is no longer drawn may have changed, but something must be the same.
        sources = {source for source, _ in _drawn_from(timeline, step)}
        for name, fault in wrong.items():
            if name[0] in sources or len(wrong) == len(last.tracks):
                raise StateError(f"The state is for other data: {fault}.")
        if saved.rules.mix != "batch":
            _require_same_batches(saved, self._stages)
        self._adopt(replace(self._feed, timeline=timeline), step, wrong)

    def _adopt(self, feed: Feed, step: int, foreign: Mapping[PartitionName, str]) -> None:
        """Check `feed`'s timeline from `step` on, and read it with all partitions but `foreign`."""
        timeline, drawn = feed.timeline, _drawn_from(feed.timeline, step)
        _, root = internals(self.index)
        tracks = [track for phase in timeline.phases for track in phase.tracks]
        known = {track.source for track in tracks}
        partitions = self._layout.partitions(s for s in root.sources if s.name in known)
        partitions = {name: found for name, found in partitions.items() if name not in foreign}
        if timeline.rules.mix == "record":
            mixed = [found for name, found in partitions.items() if name in drawn]
            check_mixable(mixed, same_types=self._arrow)
            if len({track.batch for track in tracks if track.name in drawn}) > 1:
                raise ArgumentError("mix='record' needs one batch_size for all sources.")
        self._feed = replace(feed, partitions=partitions)
        self._largest_batch = max(track.batch for track in tracks)
        self._saved = None

    def _check_dropped(self) -> None:
        tracks = self._stages[0]
        small = [track for track in tracks if track.rows < track.batch]
        if not small:
            return
        name = "/".join(filter(None, small[0].name))
        cause = f"{name!r} has {small[0].rows:,} records, and a step takes {small[0].batch:,}"
        if len(small) == len(tracks):
            raise ArgumentError(f"drop_last would leave no steps: {cause}.")
        warn(f"drop_last leaves out {len(small)} of {len(tracks)} partitions altogether: {cause}.")


def feed_of(sampler: IndexSampler) -> Feed:
    """For the rest of the package: what `sampler` reads, and in which order."""
    return sampler._feed


def keep_drawing(sampler: IndexSampler, tracks: Sequence[Track]) -> None:
    """For the rest of the package: after a restore, draw `tracks` and not the sampler's own mix."""
    sampler._stages = {0: tracks}


def _checked(rules: Rules, blend: Blend) -> Rules:
    if rules.mix not in get_args(Mix):
        raise unknown("mix", rules.mix, get_args(Mix))
    for name in ("shuffle", "endless", "drop_last"):
        if getattr(rules, name) not in (True, False):
            raise ArgumentError(f"{name} must be True or False, not {getattr(rules, name)!r}.")
    excluded = [*blend.given, *([f"mix={rules.mix!r}"] if rules.mix != "batch" else [])]
    if excluded and not rules.endless:
        raise ArgumentError(
            f"endless=False draws each record once an epoch, so it excludes {excluded[0]}."
        )
    # An endless run has no short step to drop.
    drop_last = bool(rules.drop_last and not rules.endless)
    return Rules(rules.seed, rules.mix, bool(rules.shuffle), bool(rules.endless), drop_last)


def _drawn_from(timeline: Timeline, step: int) -> set[PartitionName]:
    """The partitions that `step` or a later one can draw."""
    start = timeline.phase_at(step)[0].start
    phases = (phase for phase in timeline.phases if phase.start >= start)
    return {track.name for phase in phases for track in phase.tracks if track.weight}


def _require_same_batches(saved: Timeline, stages: Stages) -> None:
    mix, old_tracks = saved.rules.mix, saved.phases[-1].tracks
    sizes = {track.name: track.batch for track in old_tracks}
    for track in (track for tracks in stages.values() for track in tracks):
        old = old_tracks[0].batch if mix == "record" else sizes.get(track.name, track.batch)
        if old != track.batch:
            raise StateError(
                f"The state was saved with a global batch of {old:,}, and this sampler has "
                f"{track.batch:,}. Only mix='batch' can change that exactly, not mix={mix!r}."
            )
