"""A mixture's children as the tracks of a timeline, and its phases as a state holds them.

Each child is one endless pass, an item a step, so its cursor counts the items that it has yielded.
"""

from collections.abc import Sequence
from typing import Any

from mlindex.order.debts import Debts
from mlindex.order.phase import Cursor, Phase, Rules, Track
from mlindex.order.timeline import Wanted

_ENDLESS = 2**63


def rules_of(seed: int, keep_order: bool) -> Rules:
    return Rules(seed, "batch" if keep_order else "rank", purpose="mixture")


def wanted(weights: Sequence[int], *, keep_debts: bool = False) -> Wanted:
    tracks = [_track(child, weight) for child, weight in enumerate(weights) if weight]
    return Wanted({0: tracks}, keep_debts=keep_debts)


def child_of(track: Track) -> int:
    return int(track.source)


def by_child(phase: Phase, values: Sequence[int], children: int) -> list[int]:
    """`values`, which are in the order of the phase's tracks, in that of the children."""
    known = dict(zip(map(child_of, phase.tracks), values, strict=True))
    return [known.get(child, 0) for child in range(children)]


def weights_of(phase: Phase, children: int) -> list[int]:
    return by_child(phase, [track.weight for track in phase.tracks], children)


def encode(phase: Phase, children: int) -> list[Any]:
    """`[start, weights, counts]`, and then the debts if the phase keeps any."""
    counts = by_child(phase, [cursor.offset for cursor in phase.cursors], children)
    debts = phase.debts
    owed = [by_child(phase, debts.owed, children), debts.repaying] if debts else []
    return [phase.start, weights_of(phase, children), counts, *owed]


def decode(item: Sequence[Any], rules: Rules) -> Phase:
    start, weights, counts, *owed = item
    tracks = tuple(_track(child, weight) for child, weight in enumerate(weights))
    cursors = tuple(Cursor.beginning(0, t).at(n) for t, n in zip(tracks, counts, strict=True))
    debts = Debts(tuple(owed[0]), owed[1]) if owed else None
    return Phase(rules, start, tracks, cursors, debts=debts)


def _track(child: int, weight: int) -> Track:
    return Track(f"{child:09}", None, "", _ENDLESS, run_rows=1, lanes=1, batch=1, weight=weight)
