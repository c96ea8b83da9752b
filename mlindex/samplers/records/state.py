"""The state of a sampler of an index: writing it, reading it, and whether it fits the data.

A state holds the current phase, with its cursors at its first step. The cursors at any later step
follow by arithmetic, so saving computes nothing and restoring replays nothing. Every member is
spelled out, so a new field in a class changes no state. One that an earlier version lacks is left
out of a phase that does not need it, so an earlier phase keeps its checksum.
"""

import base64
import binascii
import io
import itertools
import json
import math
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from mlindex.errors import FormatVersionError, MissingExtraError, StateError, warn, whole_number
from mlindex.index.index import Index
from mlindex.index.root import PartitionMeta, Root
from mlindex.order.passes import Numbering, Recut
from mlindex.order.phase import (
    Cursor,
    PartitionName,
    Phase,
    Rules,
    Track,
    weights_by_source,
)
from mlindex.order.schedule import WINDOW, Debts
from mlindex.order.timeline import Curriculum, changes_at
from mlindex.samplers.records.arguments import BatchSize
from mlindex.samplers.records.shares import Blend, Shares
from mlindex.samplers.records.tracks import kept_partitions
from mlindex.samplers.steps import STATE_VERSION, Changes, damaged, json_checksum
from mlindex.storage import Location
from mlindex.stream.renumbering import Renumbering

FIXED = ("seed", "mix", "shuffle", "endless", "drop_last", "window")  # For a whole job.
MAX_HISTORY_BYTES = 256 << 20  # As JSON.
NOT_THIS_WALK = (
    "The state is for other data: a multi-level index of SCEPTER's shares states only with itself, "
    "and not with its conversion. Open the data that it was saved for, or start the data over."
)

_TRACK_MEMBERS = 8
_ZIP = b"PK\x03\x04"  # As torch.save writes.


class PhaseWriter:
    """The part of a state that describes phases. Each is encoded once, as the job reaches it."""

    def __init__(self) -> None:
        self._start_over()

    def __reduce__(self) -> tuple[Any, ...]:
        return PhaseWriter, ()

    def written(self, phases: Sequence[Phase]) -> dict[str, Any]:
        """`phase`, `phase_checksum` and `history`, sharing nothing mutable."""
        done = len(self._phases)
        # Phases are only ever replaced from some step on, or forgotten from the start.
        if done > len(phases) or (done and self._phases[-1] is not phases[done - 1]):
            self._start_over()
        if len(self._phases) < len(phases):
            for phase in phases[len(self._phases) :]:
                self._add(phase)
            self._checksum = json_checksum(self._current)
            self._history = self._finished_history() if len(phases) > 1 else ""
        current = {
            key: [item.copy() if isinstance(item, list) else item for item in value]
            if isinstance(value, list)
            else value
            for key, value in self._current.items()
        }
        return {"phase": current, "phase_checksum": self._checksum, "history": self._history}

    def _start_over(self) -> None:
        self._phases: list[Phase] = []
        self._current: dict[str, Any] = {}
        self._compressor = zlib.compressobj()
        # The history so far is `_text` in Base64, then `_bytes`, then what the compressor holds.
        self._text: list[str] = []
        self._bytes = b""
        self._checksum = self._history = ""

    def _add(self, phase: Phase) -> None:
        if self._phases:
            mark = b"," if len(self._phases) > 1 else b"["
            packed = self._bytes + self._compressor.compress(mark + _compact(self._current))
            whole = len(packed) // 3 * 3  # Base64 takes three bytes at a time.
            self._text.append(base64.b64encode(packed[:whole]).decode())
            self._bytes = packed[whole:]
        self._phases.append(phase)
        self._current = encode_phase(phase)

    def _finished_history(self) -> str:
        compressor = self._compressor.copy()
        end = self._bytes + compressor.compress(b"]") + compressor.flush()
        return "".join([*self._text, base64.b64encode(end).decode()])


class SavedJob:
    """What a state alone tells of the job that saved it, for the commands.

    `tracks` are what the job was about to draw at `step`.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state, self.step = state, whole_number("step", state["step"])
        self.rules = saved_rules(state)
        self._phase = current_phase(state, self.rules)
        coming = [decode_track(values) for values in state.get("next_partitions", ())]
        # If every source has run out, any weights will do, since the limits take them away again.
        spent = [track._replace(weight=1) for track in self._phase.tracks]
        self.tracks = coming or self._phase.drawn or spent
        limits = state.get("max_passes", {})
        self.max_passes: Any = {name: Fraction(passes) for name, passes in limits.items()} or None
        self.min_bucket: int | None = state.get("min_bucket")
        self._sizes = {0: state.get("num_replicas"), **dict(read_world_sizes(state))}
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
        names = {track.source for track in self.tracks}
        sources = [source for source in index.root.sources if source.name in names]
        kept = kept_partitions(sources, self.rules, self.min_bucket or 0)
        today = {(name, p.bucket): p.fingerprint for name, own in kept.items() for p in own}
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
            return Blend(select_sources=list(weights)), None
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
        blend = Blend(select_sources=[*weights, *back]) if by_size else Blend(probabilities=weights)
        return blend, note

    def maybe_new(self, index: Index) -> list[str]:
        """The sources that the job has not drawn, but may once it is resumed on today's `index`."""
        weights = weights_by_source(self.tracks)
        if index.version == 1 or "live_shares" in self.state:
            return []
        # A sampler that names its sources takes no others.
        named = Blend(select_sources=list(weights)), Blend(probabilities=weights)
        if self.state.get("shares_digest") in [blend.checked(weights).digest() for blend in named]:
            return []
        known = {track.source for track in (*self.tracks, *self._phase.tracks)}
        return [one.name for one in index.root.sources if one.rows and one.name not in known]

    def batch_size(self, index: Index, world_size: int) -> BatchSize:
        if len({track.batch for track in self.tracks}) == 1:
            return self.tracks[0].batch // world_size
        today, refilled = _partitions(index.root), self._refilled(index)
        tracks = [*(t for t in self._phase.tracks if t.name in refilled), *self.tracks]
        sizes = {t.name: t.batch // world_size for t in tracks if t.name in today}
        return {**{source: size for (source, _), size in sizes.items()}, **sizes}

    def _refilled(self, index: Index) -> set[PartitionName]:
        """The partitions that left the job because an update emptied them, and have records now."""
        fate = Renumbering(index.folder, index.root).fate
        resting = _partitions(index.root).keys() - {track.name for track in self.tracks}
        tracks = (track for track in self._phase.tracks if track.name in resting)
        return {track.name for track in tracks if fate(track.name, track.numbering) == "emptied"}


def saved_rules(state: Mapping[str, Any]) -> Rules:
    settings = {"window": WINDOW, **state}
    return Rules(*(settings[name] for name in FIXED))


def read_world_sizes(state: Mapping[str, Any]) -> Changes[int]:
    """The number of ranks is 1 before the first change."""
    try:
        pairs = state.get("world_sizes", ())
        return Changes((whole_number("step", a), whole_number("size", b, 1)) for a, b in pairs)
    except (TypeError, ValueError):
        raise damaged("its world_sizes cannot be read") from None


def read_live_shares(state: Mapping[str, Any]) -> dict[int, Shares]:
    """The curriculum that `set_probabilities` last gave the job, if any."""
    try:
        return {
            int(start): {name: Fraction(share) for name, share in stage.items()}
            for start, stage in state.get("live_shares", {}).items()
        }
    except (AttributeError, ValueError, ZeroDivisionError):
        raise damaged("its live shares cannot be read") from None


def differences(
    state: Mapping[str, Any], renumbering: Renumbering, root: Root
) -> dict[PartitionName, str]:
    """What is wrong with each track whose records the index does not descend from."""
    today = _partitions(root)
    shuffled = {s.name for s in root.sources if s.is_shuffled_by_default(root.split)}
    phase, found = current_phase(state, Rules(0)), {}
    for track, cursor in zip(phase.tracks, phase.cursors, strict=True):
        since, now = renumbering.row_map(track.name, track.numbering), today.get(track.name)
        if since and since.emptied:
            continue
        name = f"source {track.source!r}" + (f", bucket {track.bucket!r}," if track.bucket else "")
        if now is None:
            found[track.name] = f"{name} is not in the index"
        elif since is None:
            found[track.name] = (
                f"{name} holds other records: {now.rows:,} with fingerprint {now.fingerprint}, "
                f"where the state has {track.rows:,} with {track.fingerprint}"
            )
            if track.source in shuffled:
                found[track.name] += (
                    ". Its build has shuffled it. If the state is from a build that did not, "
                    "build it again with --no-shuffle"
                )
        elif renumbering.row_map(track.name, cursor.numbering) is None:
            found[track.name] = f"{name} lacks the earlier version that its pass began in"
        elif now.run_rows != track.run_rows:
            found[track.name] = (
                f"{name} was built with blocks of {now.run_rows:,} rows, not {track.run_rows:,}"
            )
    return found


def other_data(fault: str) -> StateError:
    return StateError(
        f"The state is for other data: {fault}. Open the index, version and split that it was "
        "saved for. Or leave that source out, or give it a new name, which starts it afresh. To "
        "change records under a job, use `mlindex update` and not a new build."
    )


def require_same_batches(last: Phase, step: int, stages: Curriculum) -> None:
    """Ranks that choose for themselves cannot be dealt out anew, nor slots inside a window."""
    end, sizes = changes_at(last, step), {track.name: track.batch for track in last.tracks}
    if last.chooser == "job" or (last.chooser == "slot" and end == step):
        return
    for track in itertools.chain.from_iterable(stages.values()):
        old = last.tracks[0].batch if last.chooser == "slot" else sizes.get(track.name, track.batch)
        if old != track.batch:
            when = f"before step {end:,}" if last.chooser == "slot" else "with mix='rank'"
            raise StateError(
                f"The state was saved with a global batch of {old:,}, and this sampler has "
                f"{track.batch:,}. That cannot change exactly {when}. Choose batch_size so that "
                "it times the number of ranks stays the same."
            )


def read_phases(state: Mapping[str, Any], rules: Rules) -> list[Phase]:
    current = current_phase(state, rules)
    try:
        packed = base64.b64decode(state["history"], validate=True)
        text = zlib.decompressobj().decompress(packed, MAX_HISTORY_BYTES)
        if len(text) == MAX_HISTORY_BYTES:
            warn(
                "The state's history is too large to load. The job goes on exactly, but its steps "
                f"before {current.start:,} cannot be looked up."
            )
            return [current]
        earlier = [decode_phase(item, rules) for item in json.loads(text)] if packed else []
    except (binascii.Error, zlib.error, ValueError, IndexError) as error:
        raise damaged(f"its history cannot be read ({error})") from None
    has_forgotten = (earlier or [current])[0].start != 0
    if (has_forgotten and state["state_version"] == 1) or current.start > state["step"]:
        raise damaged("its phases do not span its steps")
    return [*earlier, current]


def current_phase(state: Mapping[str, Any], rules: Rules) -> Phase:
    try:
        phase = decode_phase(state["phase"], rules)
        # Some checkpoint formats round large integers, which would silently change the order.
        if json_checksum(encode_phase(phase)) == state["phase_checksum"]:
            return phase
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError):
        pass
    raise damaged("its phase is incomplete or fails its checksum")


def encode_phase(phase: Phase) -> dict[str, Any]:
    pairs = list(zip(phase.tracks, phase.cursors, strict=True))
    item: dict[str, Any] = {
        "start": phase.start,
        "epoch": phase.epoch,
        "epoch_start": phase.epoch_start,
        "partitions": [[*encode_track(track), *_encode_cursor(cursor)] for track, cursor in pairs],
    }
    numberings = [
        [number, cursor.numbering.rows, cursor.numbering.fingerprint]
        for number, (track, cursor) in enumerate(pairs)
        if cursor.numbering != (track.rows, track.fingerprint)
    ]
    if numberings:
        item["numberings"] = numberings
    if phase.debts is not None:
        item |= {"owed": list(phase.debts.owed), "repaying": phase.debts.repaying}
    if clumped := [
        [n, t.clumped, c.clumped] for n, (t, c) in enumerate(pairs) if t.clumped or c.clumped
    ]:
        item["clumped"] = clumped
    if phase.max_passes:
        item["max_passes"] = sorted(map(list, encode_shares(phase.max_passes).items()))
    if phase.owed_records is not None:
        item["owed_records"] = list(phase.owed_records)
    return item


def decode_phase(item: Mapping[str, Any], rules: Rules) -> Phase:
    tracks = [decode_track(values[:_TRACK_MEMBERS]) for values in item["partitions"]]
    numberings = [track.numbering for track in tracks]
    for number, rows, fingerprint in item.get("numberings", ()):
        numberings[number] = Numbering(rows=rows, fingerprint=fingerprint)
    cursors = [
        _decode_cursor(values[_TRACK_MEMBERS:], numbering)
        for values, numbering in zip(item["partitions"], numberings, strict=True)
    ]
    for number, later, now in item.get("clumped", ()):
        tracks[number] = tracks[number]._replace(clumped=later)
        cursors[number] = cursors[number]._replace(clumped=now)
    debts = Debts(owed=tuple(item["owed"]), repaying=item["repaying"]) if "owed" in item else None
    limits = {name: Fraction(passes) for name, passes in item.get("max_passes", ())}
    owed = tuple(item["owed_records"]) if "owed_records" in item else None
    epoch = item["epoch"], item["epoch_start"]
    return Phase(rules, item["start"], tuple(tracks), tuple(cursors), *epoch, debts, limits, owed)


def encode_track(track: Track) -> list[Any]:
    stored = [track.source, track.bucket, track.fingerprint, track.rows, track.run_rows]
    return [*stored, track.lanes, track.batch, track.weight]


def decode_track(values: Sequence[Any]) -> Track:
    source, bucket, fingerprint, rows, run_rows, lanes, batch, weight, *clumped = values
    return Track(source, bucket, fingerprint, rows, run_rows, lanes, batch, weight, any(clumped))


def encode_shares(shares: Mapping[str, Fraction]) -> dict[str, str]:
    """As text, so that they stay exact."""
    return {name: str(share) for name, share in shares.items()}


def _encode_cursor(cursor: Cursor) -> list[int]:
    values = [cursor.pass_number, cursor.offset, cursor.rows, cursor.lanes]
    for recut in cursor.recuts:
        values += [recut.offset, recut.lanes]
    return values


def _decode_cursor(values: Sequence[int], numbering: Numbering) -> Cursor:
    pass_number, offset, rows, lanes, *recuts = values
    cuts = tuple(map(Recut, recuts[::2], recuts[1::2]))
    return Cursor(pass_number, offset, rows, lanes, numbering, cuts)


def _partitions(root: Root) -> dict[PartitionName, PartitionMeta]:
    return {(source.name, p.bucket): p for source in root.sources for p in source.partitions}


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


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
