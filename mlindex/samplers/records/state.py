"""Whether a saved state can go on with this index and these tracks.

A state holds the current phase, with its cursors at its first step. The cursors at any later step
follow by arithmetic, so saving computes nothing and restoring replays nothing.
"""

from collections.abc import Mapping
from typing import Any

from mlindex.errors import StateError
from mlindex.index.root import Root
from mlindex.order.phase import PartitionName, Phase, Rules, Track
from mlindex.order.timeline import Stages
from mlindex.samplers.records.state_codec import current_phase
from mlindex.stream.renumbering import Renumbering


def saved_tracks(state: Mapping[str, Any]) -> list[Track]:
    """What was being drawn when `state` was saved."""
    return current_phase(state, Rules(0)).drawn


def differences(phase: Phase, renumbering: Renumbering, root: Root) -> dict[PartitionName, str]:
    """What is wrong with each track whose records the index does not descend from."""
    today = {(source.name, p.bucket): p for source in root.sources for p in source.partitions}
    found = {}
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


def require_same_batches(last: Phase, stages: Stages) -> None:
    """Ranks and slots that choose for themselves cannot be dealt out anew."""
    mix = last.rules.mix
    sizes = {track.name: track.batch for track in last.tracks}
    for track in (track for tracks in stages.values() for track in tracks if mix != "batch"):
        old = last.tracks[0].batch if mix == "record" else sizes.get(track.name, track.batch)
        if old != track.batch:
            raise StateError(
                f"The state was saved with a global batch of {old:,}, and this sampler has "
                f"{track.batch:,}. Only mix='batch' can change that exactly, not mix={mix!r}. "
                "Choose batch_size so that it times the number of ranks stays the same."
            )
