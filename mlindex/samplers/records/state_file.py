"""Finding a sampler's state in a file, and what it alone tells of the job that saved it."""

import io
import itertools
import json
import math
import pickle
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from mlindex.errors import FormatVersionError, MissingExtraError, StateError, whole_number
from mlindex.index.index import Index
from mlindex.order.phase import PartitionName, Rules, Track
from mlindex.order.schedule import WINDOW
from mlindex.samplers.records.budget import BatchSize
from mlindex.samplers.records.notices import weights_by_source
from mlindex.samplers.records.shares import Blend
from mlindex.samplers.records.state import other_data
from mlindex.samplers.records.state_codec import WorldSizes, current_phase, damaged, decode_track
from mlindex.samplers.steps import STATE_VERSION
from mlindex.storage import Location
from mlindex.stream.renumbering import Renumbering

_ZIP = b"PK\x03\x04"  # As torch.save writes.


class SavedJob:
    """`tracks` are what the job was about to draw at `step`."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state, self.step = state, whole_number("step", state["step"])
        settings = (state[name] for name in ("seed", "mix", "shuffle", "endless", "drop_last"))
        self.rules = Rules(*settings)._replace(window=state.get("window", WINDOW))
        self._phase = current_phase(state, self.rules)
        coming = [decode_track(values) for values in state.get("next_partitions", ())]
        # If every source has run out, any weights will do, since the limits take them away again.
        spent = [track._replace(weight=1) for track in self._phase.tracks]
        self.tracks = coming or self._phase.drawn or spent
        limits = state.get("max_passes", {})
        self.max_passes: Any = {name: Fraction(passes) for name, passes in limits.items()} or None
        self.min_bucket: int | None = state.get("min_bucket")
        self._sizes = {0: state.get("num_replicas"), **dict(WorldSizes.read(state).changes)}
        self.world_size = whole_number("world size", [*self._sizes.values()][-1] or 1, 1)

    @classmethod
    def read(cls, file: Location) -> "SavedJob":
        try:
            found = list(_states_in(_parsed(file)))
            states = [state for n, state in enumerate(found) if state not in found[:n]]
            if any(state["state_version"] > STATE_VERSION for state in states):
                raise FormatVersionError(f"{file} holds a newer kind of state. Upgrade mlindex.")
            if len(states) == 1 and states[0]["kind"] == "index" and "walk" not in states[0]:
                return cls(states[0])
        except (StateError, FormatVersionError):
            raise
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise damaged(f"{type(error).__name__}: {error}") from None
        if len(states) > 1:
            raise StateError(f"{file} holds {len(states)} states. Save the one you mean by itself.")
        raise StateError(
            f"{file} is not the state of a sampler of an index. Save the state_dict() of the "
            "sampler or its loader. A mixture's state has one for each child, under 'samplers'."
        )

    def by_world_size(self, steps: range) -> list[tuple[range, int | None]]:
        """The parts of `steps`, each with the job's number of ranks if the state has that."""
        spans = itertools.pairwise([*self._sizes, steps.stop])
        parts = [range(max(start, steps.start), min(stop, steps.stop)) for start, stop in spans]
        return [pair for pair in zip(parts, self._sizes.values(), strict=True) if pair[0]]

    def without_shares(self) -> dict[str, Any]:
        """The state, for steps whose shares stand for its own and must not count as a change."""
        return {k: v for k, v in self.state.items() if k not in ("shares_digest", "live_shares")}

    def is_unchanged(self, index: Index) -> bool:
        """Whether the sources that were being drawn have the same records today."""
        sources, fewest = {track.source for track in self.tracks}, self.min_bucket or 0
        today = {
            (source.name, p.bucket): p.fingerprint
            for source in index.root.sources
            for p in source.partitions
            if source.name in sources and (p.bucket is None or p.rows >= fewest)
        }
        known = {track.name for track in (*self.tracks, *self._phase.tracks)}
        known -= self._refilled(index)
        return today.keys() <= known and all(
            today.get(t.name) == t.fingerprint for t in self.tracks
        )

    def blend(self, index: Index) -> tuple[Blend, str | None]:
        """The job's last shares, and a note if it may have had others on today's `index`."""
        with_records = {source.name for source in index.root.sources if source.rows}
        weights = weights_by_source(t for t in self.tracks if t.source in with_records)
        if not weights:
            raise other_data(f"source {self.tracks[0].source!r} is not in the index")
        back = sorted({source for source, _ in self._refilled(index)} - weights.keys())
        if not (back or self.rules.endless):
            return Blend(list(weights)), None
        if not back and (self.is_unchanged(index) or len(weights) == 1):
            return Blend(probabilities=weights), None
        by_size = not self.rules.endless or _go_by_size(self.tracks)
        assumed = f"the shares {'follow the sizes' if by_size else 'stay as they were'}"
        if back:
            names = ", ".join(map(repr, back))
            assumed += f", {'with' if by_size else 'without'} {names} (emptied, and then refilled)"
        note = (
            f"The index has changed since the state was saved. The steps after it assume that "
            f"{assumed}. If the sampler has others, give its flags or its --config."
        )
        return Blend([*weights, *back]) if by_size else Blend(probabilities=weights), note

    def maybe_new(self, index: Index) -> list[str]:
        """The sources that the job has not drawn, but may once it is resumed on today's `index`."""
        weights = weights_by_source(self.tracks)
        # A sampler that names its sources takes no others. Only a Loader's state can show that.
        named = {Blend(list(weights)).digest(), Blend(probabilities={0: weights}).digest()}
        if index.version == 1 or "live_shares" in self.state:
            return []
        if self.state.get("shares_digest") in named:
            return []
        known = {track.source for track in (*self.tracks, *self._phase.tracks)}
        return [one.name for one in index.root.sources if one.rows and one.name not in known]

    def batch_size(self, index: Index, world_size: int) -> BatchSize:
        if len({track.batch for track in self.tracks}) == 1:
            return self.tracks[0].batch // world_size
        today = {(s.name, p.bucket) for s in index.root.sources for p in s.partitions}
        refilled = self._refilled(index)
        tracks = [*(t for t in self._phase.tracks if t.name in refilled), *self.tracks]
        sizes = {t.name: t.batch // world_size for t in tracks if t.name in today}
        return {**{source: size for (source, _), size in sizes.items()}, **sizes}

    def _refilled(self, index: Index) -> set[PartitionName]:
        """The partitions that left the job because an update emptied them, and have records now."""
        today = {(s.name, p.bucket) for s in index.root.sources for p in s.partitions}
        fate = Renumbering(index.folder, index.root).fate
        resting = today - {track.name for track in self.tracks}
        tracks = (track for track in self._phase.tracks if track.name in resting)
        return {track.name for track in tracks if fate(track.name, track.numbering) == "emptied"}


def _go_by_size(tracks: list[Track]) -> bool:
    """Whether all passes take equally long, as they do by default."""
    rates = [track.weight * track.batch / track.rows for track in tracks]
    return math.isclose(min(rates), max(rates), rel_tol=1e-6)


def _parsed(file: Location) -> Any:
    data = file.read()
    if not data.startswith(_ZIP):
        try:
            return json.loads(data)
        except ValueError:
            raise StateError(
                f"{file} is not JSON or a checkpoint. Write the state with json.dump or torch.save."
            ) from None
    try:
        import torch
    except ImportError:
        raise MissingExtraError.of("Reading a checkpoint", "torch", "torch") from None
    try:
        return torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        raise StateError(
            f"{file} holds more than tensors and plain data, so it is not loaded. Write the "
            "loader's state_dict() to a file of its own with json.dump."
        ) from None


def _states_in(value: Any, later: int = 0) -> Iterator[dict[str, Any]]:
    """The samplers' states anywhere in `value`, each moved on by `later` steps."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _states_in(item, later)
    elif isinstance(value, Mapping):
        if {"kind", "state_version", "step"} <= value.keys():
            yield {**value, "step": value["step"] + later}
        elif isinstance(value.get("mlindex"), str):  # A Loader's.
            yield from _states_in(json.loads(value["mlindex"]), later)
        else:
            # A StatefulDataLoader may keep the sampler's state only at every nth step.
            yield from _states_in([*value.values()], later + value.get("_steps_since_snapshot", 0))
