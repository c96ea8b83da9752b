"""Phases as plain JSON. Every member is spelled out, so a new field in a class changes no state.

Version 1 is what the first release reads. A member that it does not know is written only when the
order depends on it, and makes the state version 2.
"""

import base64
import binascii
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlindex.errors import StateError, warn, whole_number
from mlindex.index.node import checksum
from mlindex.order.debts import Debts
from mlindex.order.passes import Numbering, Recut
from mlindex.order.phase import Cursor, Phase, Rules, Track

MAX_HISTORY_BYTES = 256 << 20  # As JSON.

_TRACK_MEMBERS = 8
_VERSION_1_MEMBERS = 4


class PhaseWriter:
    """The part of a state that describes phases. Each is encoded once, as the job reaches it."""

    def __init__(self) -> None:
        self._start_over()

    def __reduce__(self) -> tuple[Any, ...]:
        return PhaseWriter, ()

    def written(self, phases: Sequence[Phase]) -> dict[str, Any]:
        """`state_version`, `phase`, `phase_checksum` and `history`, sharing nothing mutable."""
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
        return {
            "state_version": 2 if self._is_version_2 or phases[0].start else 1,
            "phase": current,
            "phase_checksum": self._checksum,
            "history": self._history,
        }

    def _start_over(self) -> None:
        self._phases: list[Phase] = []
        self._current: dict[str, Any] = {}
        self._is_version_2 = False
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
        self._is_version_2 |= len(self._current) > _VERSION_1_MEMBERS

    def _finished_history(self) -> str:
        compressor = self._compressor.copy()
        end = self._bytes + compressor.compress(b"]") + compressor.flush()
        return "".join([*self._text, base64.b64encode(end).decode()])


@dataclass(frozen=True)
class WorldSizes:
    """Each step at which the number of ranks changed, with that number. It begins as 1."""

    changes: tuple[tuple[int, int], ...] = ()

    @classmethod
    def read(cls, state: Mapping[str, Any]) -> "WorldSizes":
        try:
            pairs = state.get("world_sizes", ())
            return cls(
                tuple((whole_number("step", a), whole_number("size", b, 1)) for a, b in pairs)
            )
        except (TypeError, ValueError):
            raise damaged("its world_sizes cannot be read") from None

    def written(self, step: int) -> list[list[int]]:
        return [[start, size] for start, size in self.changes if start < step]

    def continued(self, step: int, size: int) -> "WorldSizes":
        kept = tuple(change for change in self.changes if change[0] < step)
        is_same = size == (kept[-1][1] if kept else 1)
        return WorldSizes(kept if is_same else (*kept, (step, size)))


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
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise damaged("its phase is incomplete or fails its checksum")


def damaged(fault: str) -> StateError:
    return StateError(
        f"The state is damaged: {fault}. Load an earlier checkpoint, and save states in a format "
        "that keeps whole numbers and text exactly, such as JSON."
    )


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
    return item


def decode_phase(item: Mapping[str, Any], rules: Rules) -> Phase:
    tracks = tuple(decode_track(values[:_TRACK_MEMBERS]) for values in item["partitions"])
    numberings = [track.numbering for track in tracks]
    for number, rows, fingerprint in item.get("numberings", ()):
        numberings[number] = Numbering(rows=rows, fingerprint=fingerprint)
    cursors = tuple(
        _decode_cursor(values[_TRACK_MEMBERS:], numbering)
        for values, numbering in zip(item["partitions"], numberings, strict=True)
    )
    debts = Debts(owed=tuple(item["owed"]), repaying=item["repaying"]) if "owed" in item else None
    return Phase(rules, item["start"], tracks, cursors, item["epoch"], item["epoch_start"], debts)


def encode_track(track: Track) -> list[Any]:
    stored = [track.source, track.bucket, track.fingerprint, track.rows, track.run_rows]
    return [*stored, track.lanes, track.batch, track.weight]


def decode_track(values: Sequence[Any]) -> Track:
    source, bucket, fingerprint, rows, run_rows, lanes, batch, weight = values
    return Track(source, bucket, fingerprint, rows, run_rows, lanes, batch, weight)


def json_checksum(value: Any) -> str:
    return f"{checksum(_compact(value)):016x}"


def _encode_cursor(cursor: Cursor) -> list[int]:
    values = [cursor.pass_number, cursor.offset, cursor.rows, cursor.lanes]
    for recut in cursor.recuts:
        values += [recut.offset, recut.lanes]
    return values


def _decode_cursor(values: Sequence[int], numbering: Numbering) -> Cursor:
    pass_number, offset, rows, lanes, *recuts = values
    cuts = tuple(map(Recut, recuts[::2], recuts[1::2]))
    return Cursor(pass_number, offset, rows, lanes, numbering, cuts)


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
