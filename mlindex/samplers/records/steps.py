"""One rank's batches of an index, step by step. The samplers and the commands share this."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any, get_args

from mlindex.errors import ArgumentError, StateError, unknown, warn, whole_number
from mlindex.index.index import Index
from mlindex.order.phase import Epoch, Mix, PartitionName, Rules, Track
from mlindex.order.schedule import SMALLEST_WINDOW, WINDOW
from mlindex.order.timeline import Stages, Timeline, Wanted, first_chance
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records import notices
from mlindex.samplers.records.budget import BatchSize
from mlindex.samplers.records.layout import RecordOptions, check_mixable
from mlindex.samplers.records.shares import Blend, Probabilities
from mlindex.samplers.records.shares_live import LiveShares, live_blend
from mlindex.samplers.records.state import differences, other_data, require_same_batches
from mlindex.samplers.records.state_codec import (
    PhaseWriter,
    WorldSizes,
    encode_track,
    read_phases,
)
from mlindex.samplers.records.tracks import TrackMaker
from mlindex.samplers.records.walk import NOT_THIS_WALK
from mlindex.samplers.steps import Steps, require_same
from mlindex.scepter.records import Finisher
from mlindex.stream.batches import Usage, batches
from mlindex.stream.options import ReadOptions
from mlindex.stream.renumbering import Renumbering
from mlindex.stream.stream import Stream
from mlindex.wording import option


class IndexSteps(Steps[Any]):
    """`stream` is what is read, and in which order. `finisher` applies SCEPTER's options."""

    kind = "index"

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
        self._options, self._finisher, self._usage = options, finisher, Usage()
        self._rules = rules = _checked(rules, blend)._replace(seed=ranks.stream_seed(self.seed))
        self.maker = TrackMaker(index, blend, batch_size, ranks.share.num_replicas, read.lanes)
        limits = self.maker.blend.max_passes or {}
        self.max_passes = {name: Fraction(passes) for name, passes in limits.items()}
        self._stages = self._plan(self.maker.blend)
        self._writer, self._live = PhaseWriter(), LiveShares()
        self._foreign: Mapping[PartitionName, str] = {}
        self._largest_batch = 1
        self._world_sizes = WorldSizes().continued(0, ranks.share.num_replicas)
        timeline = Timeline.of(rules, Wanted(self._stages, self.max_passes))
        renumbering = Renumbering(index.folder, index.root)
        self.stream = Stream(index.folder, {}, timeline, ranks.share, read, renumbering)
        self._adopt(timeline, 0, {})
        if rules.drop_last:
            notices.check_dropped(self._stages[0])
        notices.warn_of_late_stages(rules, self._stages)
        if (end := timeline.empty_from(0)) is not None:
            warn(notices.nothing_left(end))

    def warn_of_repeats(self) -> None:
        """Warn if some partition cannot fill a step. `mlindex plan` lists them all by itself."""
        if self._rules.endless:
            ranks = self.ranks.share.num_replicas
            notices.warn_of_repeats(self._rules, self._stages, ranks)

    def items(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        made = self._batches(step, stop)
        return made if self._finisher is None else self._finisher.each(made)

    def epoch_at(self, step: int) -> Epoch | None:
        return None if self._rules.endless else self.stream.timeline.epoch_at(step)

    def epoch_start(self, number: int) -> int:
        return self.stream.timeline.numbered_epoch(number).start

    @property
    def largest_step(self) -> int:
        return self._largest_batch

    def stats(self) -> dict[str, Any]:
        left_out = {"left_out": self.maker.left_out()} if self.maker.blend.min_bucket else {}
        return self._usage.report() | left_out

    def shares_at(self, step: int) -> Mapping[str, int]:
        """Each source's weight at `step`."""
        return notices.weights_by_source(self.stream.timeline.phase_at(step)[0].tracks)

    def set_probabilities(self, probabilities: Probabilities, step: int) -> None:
        """Draw these shares from `step` on, or raise and change nothing."""
        blend, timeline = self._live_blend(probabilities), self.stream.timeline
        stages = self._plan(blend)
        require_same_batches(timeline.before(step)[-1], stages)
        wanted = Wanted(stages, self.max_passes, keep_debts=True)
        timeline = timeline.continued(step, wanted, self.stream.renumbering.fate)
        self._adopt(timeline, step, self._foreign)
        self._live = self._live.changed(step, blend.probabilities, timeline.phases[0].start)

    def keep_drawing(self, tracks: Sequence[Track]) -> None:
        """After a restore, draw `tracks` and not the mix that these steps were made with."""
        self._stages = {0: tracks}

    def loader_state(self) -> dict[str, Any]:
        """With this in a state, a restore that changes the shares counts as a live change."""
        return {"shares_digest": self._digest}

    def state(self, step: int) -> dict[str, Any]:
        timeline = self.stream.timeline
        phases, newer = timeline.before(step), dict[str, Any]()
        if self._rules.window != WINDOW:
            newer["window"] = self._rules.window
        if self.max_passes:
            newer["max_passes"] = {name: str(passes) for name, passes in self.max_passes.items()}
        if live := self._live.written(step):
            newer |= self.loader_state() | live
            coming = timeline.phase_at(first_chance(self._rules, step))[0]
            if coming is not phases[-1]:  # Only the commands need it, as they have no sampler.
                newer["next_partitions"] = list(map(encode_track, coming.drawn))
        state = self._settings() | self._writer.written(phases)
        # The order depends on neither of these, so they need no new version. The commands use them.
        if sizes := self._world_sizes.written(step + 1 if "next_partitions" in newer else step):
            state["world_sizes"] = sizes
        if self.maker.blend.min_bucket:
            state["min_bucket"] = self.maker.blend.min_bucket
        return state | newer | {"state_version": 2} if newer else state

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        if "walk" in state:
            raise StateError(NOT_THIS_WALK)
        require_same({"window": WINDOW, **state}, **self._settings(), window=self._rules.window)
        saved = Timeline(read_phases(state, self._rules))
        last = saved.phases[-1]
        live = LiveShares.restored(state, self._digest) if self._rules.endless else LiveShares()
        stages = self._stages if live.latest is None else self._saved_stages(live.latest)
        wanted = Wanted(stages, self.max_passes, keep_debts=bool(live.changes))
        foreign = differences(last, self.stream.renumbering, self.index.root)
        # A source that is no longer drawn may have changed, but something must be the same.
        if len(foreign) == len(last.tracks):
            raise other_data(next(iter(foreign.values())))
        require_same_batches(last, stages)
        if state.get("shares_digest") != self._digest:
            notices.warn_of_other_shares(last, step, wanted, self.maker.blend)
        sizes = WorldSizes.read(state).continued(step, self.ranks.share.num_replicas)
        self._adopt(saved.continued(step, wanted, self.stream.renumbering.fate), step, foreign)
        self._world_sizes, self._live = sizes, live
        earlier = (track.batch for phase in saved.phases for track in phase.tracks)
        self._largest_batch = max(self._largest_batch, *earlier)

    @cached_property
    def _digest(self) -> str:
        return self.maker.blend.digest()

    def _batches(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        end = self.stream.timeline.empty_from(step)
        runs_out = end is not None and (stop is None or end < stop)
        record_format = self._options.record_format
        yield from batches(
            self.stream, step, end if runs_out else stop, self._usage, record_format=record_format
        )
        if end is not None and runs_out:
            raise ArgumentError(notices.nothing_left(self.stream.timeline.phase_at(end)[0].start))

    def _live_blend(self, probabilities: Probabilities) -> Blend:
        blend = live_blend(self.maker.blend, probabilities, self.maker.sources)
        _checked(self._rules, blend)
        return blend

    def _saved_stages(self, probabilities: Probabilities) -> Stages:
        try:
            return self._plan(self._live_blend(probabilities))
        except ArgumentError as error:
            raise StateError(
                f"The shares that set_probabilities gave this job cannot go on: {error} Make the "
                f"sampler with new {option('probabilities')}, which replace them."
            ) from None

    def _plan(self, blend: Blend) -> Stages:
        stages = self.maker.stages(blend, self._rules)
        names = {track.source for tracks in stages.values() for track in tracks}
        drawn = [source for source in self.index.root.sources if source.name in names]
        self._options.check(drawn)
        if self._finisher:
            for source in drawn:
                for partition in source.partitions:
                    self._finisher.check(source.name, {**source.attributes, **partition.attributes})
        return stages

    def _settings(self) -> dict[str, Any]:
        """What every state holds, and may not change."""
        rules = self._rules
        return {
            "seed": self.seed,
            "mix": rules.mix,
            "shuffle": rules.shuffle,
            "endless": rules.endless,
            "drop_last": rules.drop_last,
        } | ({"num_replicas": self.ranks.num_replicas} if rules.mix == "rank" else {})

    def _adopt(self, timeline: Timeline, step: int, foreign: Mapping[PartitionName, str]) -> None:
        """Check `timeline` from `step` on, and read it with all partitions but the `foreign`."""
        coming = [track for phase in timeline.since(step) for track in phase.drawn]
        drawn, batch_sizes = {track.name for track in coming}, {track.batch for track in coming}
        sources = {source for source, _ in drawn}
        for name, fault in foreign.items():
            if name[0] in sources:
                raise other_data(fault)
        self.stream.renumbering.check(timeline.phase_at(step)[0], drawn)
        # The last phase has every track that an earlier one had. Partitions that the stream already
        # has stay the same objects, so that their cached blocks are found again.
        partitions = dict(self.stream.partitions)
        missing = {t.source for t in timeline.phases[-1].tracks if t.name not in partitions}
        new = self._options.partitions(s for s in self.index.root.sources if s.name in missing)
        partitions = {name: p for name, p in (new | partitions).items() if name not in foreign}
        if self._rules.mix == "record":
            mixed = [found for name, found in partitions.items() if name in drawn]
            check_mixable(mixed, same_types=self.yields == "columns")
            if len(batch_sizes) > 1:
                raise ArgumentError("mix='record' needs one batch_size for all sources.")
        self.stream = replace(self.stream, timeline=timeline, partitions=partitions)
        self._foreign, self._largest_batch = foreign, max([self._largest_batch, *batch_sizes])


def _checked(rules: Rules, blend: Blend) -> Rules:
    if rules.mix not in get_args(Mix):
        raise unknown("mix", rules.mix, get_args(Mix))
    for name in ("shuffle", "endless", "drop_last"):
        if getattr(rules, name) not in (True, False):
            raise ArgumentError(f"{name} must be True or False, not {getattr(rules, name)!r}.")
    window = whole_number("window", rules.window, None)
    if not SMALLEST_WINDOW <= window <= WINDOW:
        raise ArgumentError(f"window must be from {SMALLEST_WINDOW} to {WINDOW:,}, not {window:,}.")
    excluded = [*blend.given, *(n for n in ("share_by", "max_passes") if getattr(blend, n))]
    excluded += [option("mix", rules.mix)] if rules.mix != "batch" else []
    if excluded and not rules.endless:
        raise ArgumentError(
            f"{option('endless', False)} draws each record once an epoch, so it excludes "
            f"{excluded[0]}."
        )
    if blend.max_passes and rules.mix != "batch":
        raise ArgumentError(
            f"{option('max_passes')} needs {option('mix', 'batch')}: with {rules.mix!r}, a source "
            "could stop only at the end of a window."
        )
    # An endless job has no short step to drop.
    drop_last = bool(rules.drop_last and not rules.endless)
    return Rules(rules.seed, rules.mix, bool(rules.shuffle), bool(rules.endless), drop_last, window)
