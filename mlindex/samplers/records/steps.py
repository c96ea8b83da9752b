"""One rank's batches of an index, step by step. The samplers and the commands share this."""

import copy
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlindex.errors import ArgumentError, StateError, warn
from mlindex.index.index import Index
from mlindex.order.phase import Epoch, PartitionName, Track, weights_by_source
from mlindex.order.timeline import Curriculum, Timeline, Wanted, changes_at
from mlindex.samplers.ranks import Ranks
from mlindex.samplers.records import checks
from mlindex.samplers.records.arguments import RecordArguments, no_limits_by_rank, not_in_epochs
from mlindex.samplers.records.layout import RecordLayout, check_mixable
from mlindex.samplers.records.shares import CheckedBlend, Probabilities, Shares, owner
from mlindex.samplers.records.state import (
    FIXED,
    NOT_THIS_WALK,
    PhaseWriter,
    current_phase,
    differences,
    encode_shares,
    encode_track,
    other_data,
    read_live_shares,
    read_phases,
    read_world_sizes,
    require_same_batches,
    saved_rules,
)
from mlindex.samplers.records.tracks import TrackMaker
from mlindex.samplers.steps import Changes, Steps, require_same
from mlindex.stream.batches import Usage, batches
from mlindex.stream.forecast import Consumption
from mlindex.stream.packs import SeqLens
from mlindex.stream.renumbering import Renumbering
from mlindex.stream.stream import Stream
from mlindex.wording import option


class IndexSteps(Steps[Any]):
    """`stream` is what is read, and in which order.

    If `index` was converted on opening, and shuffled, `unshuffled` makes the same steps over the
    input's order. A state that was saved before conversions were shuffled needs those.
    """

    kind = "index"

    def __init__(
        self,
        index: Index,
        given: RecordArguments,
        ranks: Ranks,
        layout: RecordLayout,
        unshuffled: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(ranks)
        self.index, self.seed = index, int(given.seed)
        self.yields = "columns" if given.in_columns else "record lists"
        self.held_out, self.shuffle = index.root.is_held_out, bool(given.shuffle)
        self.padding = None if given.padding is None else bool(given.padding)
        self.maker = TrackMaker(index, given, ranks.share.num_replicas)
        self._layout, self._unshuffled = layout, unshuffled
        self._usage, self._writer, self._consumption = Usage(), PhaseWriter(), Consumption()
        self._digest = self.maker.blend.digest()
        self._live = Changes[Mapping[int, Shares]]()  # What `set_probabilities` has given.
        self._note_world_size(Changes(), 0)
        self._largest_batch, self._seq_len = 1, given.seq_len
        self._own_steps: tuple[Timeline, Epoch, int] | None = None  # The latest.
        self._rules = given.rules(ranks.stream_seed(self.seed), held_out=self.held_out)
        # A loaded state decides the rules that the caller has left open.
        self._unchosen = {name for name in ("mix", "window") if getattr(given, name) is None}
        self._unchosen |= {"endless"} if given.endless is None and self.held_out else set()
        self._first_rules, self._endless_for = self._rules, given.endless_for
        self._is_restored = False
        self._stages = self._plan(self.maker.blend)
        self._empty = self.maker.empty(self.maker.blend)
        if index.root.base_version == 1:  # No update has emptied them, so no state has drawn them.
            checks.refuse_empty(self._empty)
        timeline = Timeline.of(self._rules, Wanted(self._stages, self.maker.blend.max_passes))
        renumbering = Renumbering(index.folder, index.root)
        self.stream = Stream(index.folder, {}, timeline, ranks.share, given.read, renumbering)
        self._adopt(timeline, 0, {})
        if self._rules.drop_last:
            checks.check_dropped(self._rules, self._stages[0])
        checks.warn_of_late_stages(self._rules, self._stages)
        if (end := timeline.empty_from(0)) is not None:
            warn(checks.nothing_left(end))

    def warn_of_repeats(self) -> None:
        """Warn if some partition cannot fill a step. `mlindex plan` lists them all by itself."""
        if self._rules.endless:
            checks.warn_of_repeats(self._rules, self._stages, self.ranks.share.num_replicas)

    @property
    def evaluates(self) -> bool:
        """So does an epoch of the source `test`, in an index that has a source `train`."""
        beside = (checks.training_beside(track.source) for track in self._stages[0])
        return super().evaluates or all(name in self.maker.sources for name in beside)

    def check_start(self) -> None:
        unchosen = () if self._is_restored else self._unchosen
        if "endless" in unchosen and self._endless_for:
            checks.refuse_unchosen_end(self._endless_for)
        checks.refuse_empty(self._empty)
        timeline = self.stream.timeline
        is_evaluation = self.evaluates and not self._rules.endless
        if is_evaluation and self.padding is None:
            checks.refuse_unchosen_padding(timeline.phases[-1], self.ranks.share.num_replicas)
        if not is_evaluation and "mix" in unchosen:
            checks.refuse_unchosen_mix(self.maker.sources, timeline)

    def items(self, step: int, stop: int | None) -> Generator[Any, None, None]:
        end = self.stream.timeline.empty_from(step)
        runs_out = end is not None and (stop is None or end < stop)
        made = batches(
            self.stream,
            step,
            end if runs_out else stop,
            self._usage,
            record_format=self._layout.record_format,
            seq_lens=self._seq_lens,
            skip_padding=self.padding is False,
        )
        yield from self._layout.finished(made)
        if end is not None and runs_out:
            raise ArgumentError(checks.nothing_left(self.stream.timeline.phase_at(end)[0].start))

    def epoch_at(self, step: int) -> Epoch | None:
        return None if self._rules.endless else self.stream.timeline.epoch_at(step)

    def epoch_start(self, number: int) -> int:
        return self.stream.timeline.numbered_epoch(number).start

    def own_steps(self, epoch: Epoch) -> int:
        timeline, steps = self.stream.timeline, range(epoch.start, epoch.stop)
        if self.padding is not False:
            return len(steps)
        if self._own_steps is None or self._own_steps[:2] != (timeline, epoch):
            sat_out = sum(
                step in span and records <= self.ranks.share.rank
                for phase, span in timeline.phases_over(steps)
                for step, records in phase.short_steps(epoch.number).items()
            )
            self._own_steps = timeline, epoch, len(steps) - sat_out
        return self._own_steps[2]

    @property
    def largest_step(self) -> int:
        return self._largest_batch

    def stats(self) -> dict[str, Any]:
        left_out = {"left_out": self.maker.left_out(self._rules)} if self.maker.min_bucket else {}
        return self._usage.report() | left_out

    def consumed(self, step: int) -> dict[str, dict[str, float]]:
        """Each source's `records` and `passes` before `step`, on all ranks and in the whole job.

        With `share_by` there is also `amount`, which is estimated from each bucket's mean.
        """
        records, passes = self._consumption.at(self.stream, step)
        found = {name: {"records": 0, "passes": count} for name, count in sorted(passes.items())}
        for (name, _), count in records.items():
            found[name]["records"] += count
        if (field := self.maker.blend.share_by) is not None:
            for name, own in found.items():
                own["amount"] = 0.0
                if (source := self.maker.sources.get(name)) and own["records"]:
                    totals = self.maker.totals(source, field)
                    for one in source.partitions:
                        own["amount"] += records[name, one.bucket] * totals[one.bucket] / one.rows
        return found

    def sources_in(self, state: Mapping[str, Any]) -> set[str]:
        drawn = current_phase(state, self._rules).drawn if "phase" in state else ()
        return {track.source for track in drawn}

    def shares_at(self, step: int) -> Mapping[str, int]:
        """Each source's weight at `step`."""
        return weights_by_source(self.stream.timeline.phase_at(step)[0].tracks)

    def set_probabilities(self, probabilities: Probabilities, step: int) -> None:
        """Draw these shares from `step` on, or raise and change nothing."""
        blend, stages = self._live_stages(probabilities)
        last = self.stream.timeline.before(step)[-1]
        checks.refuse_empty(self._never_drawn(blend, last.tracks))
        require_same_batches(last, step, stages)
        wanted = Wanted(stages, blend.max_passes)
        timeline = self.stream.timeline.continued(step, wanted, self.stream.renumbering.fate)
        self._adopt(timeline, step, self._foreign)
        self._live = self._live.changed(step, blend.curriculum, timeline.phases[0].start)
        self._empty = []

    def keep_drawing(self, tracks: Sequence[Track]) -> None:
        """After a restore, draw `tracks` and not the mix that these steps were made with."""
        self._stages = {0: tracks}

    def state(self, step: int) -> dict[str, Any]:
        timeline, live = self.stream.timeline, self._live.at(step)
        phases = timeline.before(step)
        state = self._settings() | {"shares_digest": self._digest}
        if live:
            state["live_shares"] = {str(start): encode_shares(own) for start, own in live.items()}
        if self.padding is not None:
            state["padding"] = self.padding
        # The rest is for the commands, which have no sampler.
        coming = timeline.phase_at(changes_at(phases[-1], step))[0] if live else phases[-1]
        if coming is not phases[-1]:
            state["next_partitions"] = [[*encode_track(t), t.clumped] for t in coming.drawn]
        if sizes := self._world_sizes.before(step if coming is phases[-1] else step + 1):
            state["world_sizes"] = list(map(list, sizes))
        if self.maker.blend.max_passes:
            state["max_passes"] = encode_shares(self.maker.blend.max_passes)
        if self.maker.min_bucket:
            state["min_bucket"] = self.maker.min_bucket
        return state | self._writer.written(phases)

    def restore(self, state: Mapping[str, Any], step: int) -> None:
        if "walk" in state:
            raise StateError(NOT_THIS_WALK)
        twin = copy.copy(self)
        if self._unshuffled and differences(state, self.stream.renumbering, self.index.root):
            twin = self._unshuffled()
        twin._go_on_from(state, step)
        vars(self).update(vars(twin))

    def _go_on_from(self, state: Mapping[str, Any], step: int) -> None:
        """`restore`, except that it may have changed these steps when it raises."""
        rules, made_with, blend = saved_rules(state), self._rules, self.maker.blend
        taken = self._first_rules._replace(
            **{name: getattr(rules, name) for name in self._unchosen}
        )
        endless = taken.endless or self._first_rules.endless  # Or else the state is refused.
        self._rules = taken._replace(endless=endless, drop_last=taken.drop_last and not endless)
        self._is_restored = True
        if self.padding is None:  # Before version 3, it was not a choice.
            self.padding = state.get("padding", True if state["state_version"] < 3 else None)
        require_same({"window": rules.window, **state}, **self._settings())
        if blend.max_passes and rules.mix == "rank":
            raise StateError(f"The state was saved with mix='rank'. {no_limits_by_rank()}")
        if self._rules._replace(window=0) != made_with._replace(window=0):
            self._stages = self._plan(blend)
        saved = Timeline(read_phases(state, self._rules))
        last, stages = saved.phases[-1], self._stages
        # Shares that were set live go on, unless the constructor's have been changed.
        is_same = state.get("shares_digest", self._digest) == self._digest
        live = read_live_shares(state) if is_same else {}
        self._live = Changes([(0, live)] if live else [])
        if live:
            blend, stages = self._saved_stages(live)
        foreign = differences(state, self.stream.renumbering, self.index.root)
        # A source that is no longer drawn may have changed, but something must be the same.
        if len(foreign) == len(last.tracks):
            raise other_data(next(iter(foreign.values())))
        require_same_batches(last, step, stages)
        wanted = Wanted(stages, blend.max_passes)
        self._adopt(saved.continued(step, wanted, self.stream.renumbering.fate), step, foreign)
        self._note_world_size(read_world_sizes(state), step)
        earlier = (track.batch for phase in saved.phases for track in phase.tracks)
        self._largest_batch = max(self._largest_batch, *earlier)
        self._empty = self._never_drawn(blend, last.tracks)
        if emptied := [name for name in self.maker.empty(blend) if name not in self._empty]:
            checks.warn_of_emptied(emptied)
        elif state.get("shares_digest") != self._digest:
            checks.warn_of_other_shares(last, step, wanted, blend)

    def _note_world_size(self, earlier: Changes[int], step: int) -> None:
        kept, size = earlier.before(step), self.ranks.share.num_replicas
        self._world_sizes = kept if size == (kept.at(step) or 1) else kept.changed(step, size)

    def _never_drawn(self, blend: CheckedBlend, tracks: Sequence[Track]) -> list[str]:
        """What `blend` gives a share, although it has no records and has had none in this job."""
        empty = self.maker.empty(blend)
        known = {owner(track.source, empty) for track in tracks} if empty else set()
        return [name for name in empty if name not in known]

    def _live_stages(self, probabilities: Any) -> tuple[CheckedBlend, Curriculum]:
        if not self._rules.endless:
            raise not_in_epochs("probabilities", is_chosen="endless" not in self._unchosen)
        blend = self.maker.blend.with_probabilities(probabilities, self.maker.sources)
        return blend, self._plan(blend)

    def _saved_stages(self, probabilities: Any) -> tuple[CheckedBlend, Curriculum]:
        try:
            return self._live_stages(probabilities)
        except ArgumentError as error:
            raise StateError(
                f"The shares that set_probabilities gave this job cannot go on: {error} Make the "
                f"sampler with new {option('probabilities')}, which replace them."
            ) from None

    def _plan(self, blend: CheckedBlend) -> Curriculum:
        stages = self.maker.stages(blend, self._rules)
        names = {track.source for tracks in stages.values() for track in tracks}
        drawn = [source for source in self.index.root.sources if source.name in names]
        checks.check_sources(drawn, blend, self.index.root, self._rules)
        self._layout.check(drawn)
        self._seq_lens = SeqLens.of(self._seq_len, drawn)
        return stages

    def _settings(self) -> dict[str, Any]:
        """What every state holds, and may not change."""
        settings = {name: getattr(self._rules, name) for name in FIXED} | {"seed": self.seed}
        if self._rules.mix == "rank":
            settings["num_replicas"] = self.ranks.num_replicas
        return settings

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
        new = self._layout.partitions(s for s in self.index.root.sources if s.name in missing)
        partitions = {name: p for name, p in (new | partitions).items() if name not in foreign}
        if self._rules.mix == "record":
            mixed = [found for name, found in partitions.items() if name in drawn]
            check_mixable(mixed, same_types=self.yields == "columns")
        self.stream = replace(self.stream, timeline=timeline, partitions=partitions)
        self._foreign, self._largest_batch = foreign, max([self._largest_batch, *batch_sizes])
