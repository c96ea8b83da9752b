"""A timeline as plain JSON, and the check that an index still holds its records.

A state holds the current phase, with its cursors at its first step. The cursors at any later step
follow by arithmetic, so saving computes nothing and restoring replays nothing.
"""

import base64
import binascii
import itertools
import json
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from mlindex.errors import StateError
from mlindex.index.node import checksum
from mlindex.index.root import PartitionMeta, Root, read_root
from mlindex.order.passes import Recut
from mlindex.order.phase import Cursor, PartitionName, Phase, Rules, Track
from mlindex.order.timeline import Timeline
from mlindex.storage import Location

_MAX_HISTORY_BYTES = 256 << 20


class SavedPhases:
    """The part of a state that describes `phases`, worked out once."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        *earlier, self._phase = map(_encode, phases)
        packed = zlib.compress(json.dumps(earlier, separators=(",", ":")).encode())
        self._history = base64.b64encode(packed).decode() if earlier else ""
        self._checksum = json_checksum(self._phase)

    def fresh(self) -> dict[str, Any]:
        # Each partition is one flat list, so a shallow copy of those shares nothing.
        phase = self._phase | {"partitions": list(map(list.copy, self._phase["partitions"]))}
        return {"phase": phase, "phase_checksum": self._checksum, "history": self._history}


def load_timeline(state: Mapping[str, Any], rules: Rules) -> Timeline:
    current = _current_phase(state, rules)
    try:
        packed = base64.b64decode(state["history"], validate=True)
        text = zlib.decompressobj().decompress(packed, _MAX_HISTORY_BYTES)
        earlier = [_decode(item, rules) for item in json.loads(text)] if packed else []
    except (binascii.Error, zlib.error, ValueError) as error:
        raise StateError(f"The state is damaged: its history cannot be read ({error}).") from None
    if (earlier or [current])[0].start != 0 or current.start > state["step"]:
        raise StateError("The state is damaged: its phases do not span its steps.")
    return Timeline((*earlier, current))


def saved_tracks(state: Mapping[str, Any]) -> list[Track]:
    """What was being drawn when `state` was saved."""
    return [track for track in _current_phase(state, Rules(0)).tracks if track.weight]


def differences(tracks: Iterable[Track], folder: Location, root: Root) -> dict[PartitionName, str]:
    """What is wrong with each track whose rows the index does not hold, appends aside."""

    @cache
    def partitions(version: int) -> dict[PartitionName, PartitionMeta]:
        sources = (root if version == root.version else read_root(folder, version)).sources
        return {(source.name, p.bucket): p for source in sources for p in source.partitions}

    def as_saved(track: Track) -> PartitionMeta | None:
        """The partition in the first version that had as many rows. Appends only add rows."""

        def rows(version: int) -> int:
            partition = partitions(version).get(track.name)
            return partition.rows if partition else 0

        version = root.version
        if rows(version) > track.rows:
            version = root.base_version
            version += bisect_left(range(version, root.version), track.rows, key=rows)
        return partitions(version).get(track.name)

    found = {}
    for track in tracks:
        then, now = as_saved(track), partitions(root.version).get(track.name)
        name = f"source {track.source!r}" + (f", bucket {track.bucket!r}," if track.bucket else "")
        if then is None or now is None:
            found[track.name] = f"{name} is not in the index"
        elif (then.rows, then.fingerprint) != (track.rows, track.fingerprint):
            found[track.name] = (
                f"{name} holds other records: {now.rows:,} with fingerprint {now.fingerprint}, "
                f"where the state has {track.rows:,} with {track.fingerprint}"
            )
        elif now.run_rows != track.run_rows:
            found[track.name] = (
                f"{name} was built with blocks of {now.run_rows:,} rows, not {track.run_rows:,}"
            )
    return found


def _current_phase(state: Mapping[str, Any], rules: Rules) -> Phase:
    try:
        phase = _decode(state["phase"], rules)
        # Some checkpoint formats round large integers, which would silently change the order.
        if json_checksum(_encode(phase)) == state["phase_checksum"]:
            return phase
    except (KeyError, TypeError):
        pass
    raise StateError("The state is damaged: its phase is incomplete or fails its checksum.")


def _encode(phase: Phase) -> dict[str, Any]:
    return {
        "start": phase.start,
        "epoch": phase.epoch,
        "epoch_start": phase.epoch_start,
        "partitions": [
            [*track, *cursor[:-1], *itertools.chain(*cursor.recuts)]
            for track, cursor in zip(phase.tracks, phase.cursors, strict=True)
        ],
    }


def _decode(item: Mapping[str, Any], rules: Rules) -> Phase:
    cut = len(Track._fields)
    tracks = tuple(Track(*values[:cut]) for values in item["partitions"])
    cursors = tuple(_cursor(*values[cut:]) for values in item["partitions"])
    return Phase(rules, item["start"], tracks, cursors, item["epoch"], item["epoch_start"])


def _cursor(pass_number: int, offset: int, rows: int, lanes: int, *recuts: int) -> Cursor:
    return Cursor(pass_number, offset, rows, lanes, tuple(map(Recut, recuts[::2], recuts[1::2])))


def json_checksum(value: Any) -> str:
    return f"{checksum(json.dumps(value, separators=(',', ':')).encode()):016x}"
