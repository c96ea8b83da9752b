"""One rank's batches of an index, step by step. The samplers and the commands share this."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from mlindex.errors import ArgumentError, StateError, unknown, warn, whole_number
from mlindex.index.index import Index
from mlindex.order.phase import Epoch, Mix, PartitionName, Rules, Track
from mlindex.order.timeline import Stages, Timeline
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records.layout import RecordOptions, check_mixable
from mlindex.samplers.records.shares import BatchSize, Blend, Probabilities, plan_stages
from mlindex.samplers.records.state import SavedPhases, differences, load_timeline
from mlindex.samplers.records.walk import NOT_THIS_WALK
from mlindex.samplers.steps import Steps, require_same
from mlindex.scepter.records import Finisher
from mlindex.stream.batches import Usage, batches
from mlindex.stream.options import ReadOptions
from mlindex.stream.stream import Stream


class IndexSteps(Steps[Any]):
    """`stream` is what is read, and in which order. `finisher` applies SCEPTER's options."""

    kind = "index"
    stream: Stream
    _saved: tuple[int, SavedPhases] | None  # The last state's number of phases, and their JSON.

    def __init__(
        self,
        index: Index,
        batch_size: BatchSize,
        ranks: Ranks,
        rules: Rules,
        blend: Blend,
        options: RecordOptions,
        read: ReadOptions,
        finisher: Finisher | None = None,
    ) -> None:
        super().__init__(ranks)
        self.index, self.seed = index, whole_number("seed", rules.seed, None)
        self.yields = "record lists" if options.record_format == "dict" else "columns"
        self._batch_size, self._blend = batch_size, blend
        self._options, self._finisher, self._usage = options, finisher, Usage()
        rules = _checked(rules, blend)._replace(seed=ranks.stream_seed(self.seed))
        self._stages = self._plan(blend, rules, read)
        timeline = Timeline.of(rules, self._stages)
        self._adopt(Stream(index.folder, {}, timeline, ranks.share, read), 0, {})
        if rules.drop_last:
            self._check_dropped()

    def items(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        record_format = self._options.record_format
        made = batches(self.stream, step, stop, self._usage, record_format=record_format)
        return made if self._finisher is None else self._finisher.each(made)

    def epoch_at(self, step: int) -> Epoch | None:
        timeline = self.stream.timeline
        return None if timeline.rules.endless else timeline.epoch_at(step)

    def epoch_start(self, number: int) -> int:
        return self.stream.timeline.numbered_epoch(number).start

    @property
    def largest_step(self) -> int:
        return self._largest_batch

    def stats(self) -> dict[str, Any]:
        return self._usage.report()

    def shares_at(self, step: int) -> Mapping[str, int]:
        """Each source's weight at `step`."""
        weights = Counter[str]()
        for track in self.stream.timeline.phase_at(step)[0].tracks:
            weights[track.source] += track.weight
        return weights

    def set_probabilities(self, probabilities: Probabilities, step: int) -> None:
        """Go on from `step` as a new sampler with these shares would, or raise."""
        timeline, blend = self.stream.timeline, Blend(probabilities=probabilities)
        _checked(timeline.rules, blend)
        stages = self._plan(blend, timeline.rules, self.stream.options)
        self._adopt(replace(self.stream, timeline=timeline.continued(step, stages)), step, {})

    def keep_drawing(self, tracks: Sequence[Track]) -> None:
        """After a restore, draw `tracks` and not the mix that these steps were made with."""
        self._stages = {0: tracks}

    def _plan(self, blend: Blend, rules: Rules, read: ReadOptions) -> Stages:
        sources, ranks = self.index.root.sources, self.ranks.share.num_replicas
        stages = plan_stages(sources, blend, self._batch_size, ranks, read.lanes, rules)
        names = {track.source for tracks in stages.values() for track in tracks}
        drawn = [source for source in sources if source.name in names]
        self._options.check(drawn)
        if self._finisher:
            for source in drawn:
                for partition in source.partitions:
                    self._finisher.check(source.name, {**source.attributes, **partition.attributes})
        return stages

    def _settings(self) -> dict[str, Any]:
        rules = self.stream.timeline.rules
        ranks = {"num_replicas": self.ranks.num_replicas} if rules.mix == "rank" else {}
        return rules._asdict() | {"seed": self.seed} | ranks

    def state(self, step: int) -> dict[str, Any]:
        phases = self.stream.timeline.before(step)
        if self._saved is None or self._saved[0] != len(phases):
            self._saved = len(phases), SavedPhases(phases)
        return self._settings() | self._saved[1].fresh()

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        if "walk" in state:
            raise StateError(NOT_THIS_WALK)
        require_same(state, **self._settings())
        saved = load_timeline(state, self.stream.timeline.rules)
        timeline = saved.continued(step, self._stages)
        last = saved.phases[-1]
        wrong = differences(last.tracks, self.index.folder, self.index.root)
        # A source that is no longer drawn may have changed, but something must be the same.
        sources = {source for source, _ in _drawn_from(timeline, step)}
        for name, fault in wrong.items():
            if name[0] in sources or len(wrong) == len(last.tracks):
                raise StateError(f"The state is for other data: {fault}.")
        if saved.rules.mix != "batch":
            _require_same_batches(saved, self._stages)
        self._adopt(replace(self.stream, timeline=timeline), step, wrong)

    def _adopt(self, stream: Stream, step: int, foreign: Mapping[PartitionName, str]) -> None:
        """Check `stream` from `step` on, and read it with all partitions but `foreign`."""
        timeline, drawn = stream.timeline, _drawn_from(stream.timeline, step)
        root = self.index.root
        tracks = [track for phase in timeline.phases for track in phase.tracks]
        known = {track.source for track in tracks}
        partitions = self._options.partitions(s for s in root.sources if s.name in known)
        partitions = {name: found for name, found in partitions.items() if name not in foreign}
        if timeline.rules.mix == "record":
            mixed = [found for name, found in partitions.items() if name in drawn]
            check_mixable(mixed, same_types=self.yields == "columns")
            if len({track.batch for track in tracks if track.name in drawn}) > 1:
                raise ArgumentError("mix='record' needs one batch_size for all sources.")
        self.stream = replace(stream, partitions=partitions)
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
