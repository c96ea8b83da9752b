"""Where a source's splits and buckets come from: its options, its ledger, or its input's index."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlindex.builder.options import Options
from mlindex.builder.sources.appending import History
from mlindex.builder.sources.deriving import Derived
from mlindex.builder.spills import Place
from mlindex.errors import ArgumentError
from mlindex.index.root import TRAIN, SourceMeta
from mlindex.stages.buckets import Bucketing, stored_bucketing
from mlindex.stages.splits import Splitting
from mlindex.wording import option


@dataclass(frozen=True)
class Routing:
    """A source's rules. Records from an index that has the same rule keep their split or bucket."""

    splitting: Splitting | None
    bucketing: Bucketing | None
    keeps_splits: bool
    keeps_buckets: bool

    @classmethod
    def of(
        cls,
        options: Options,
        derived: Derived | None,
        history: History | None,
        old: SourceMeta | None,
    ) -> "Routing":
        splitting, bucketing = _given_splitting(options), options.get("bucket")
        keeps_splits = keeps_buckets = False
        if splitting is None:
            theirs = derived.splitting(options) if derived else None
            splitting = history.ledger.splitting if history else theirs
            keeps_splits = derived is not None and theirs == splitting
            if not keeps_splits and (theirs or splitting) and not (splitting and splitting.field):
                raise _cannot_split(splitting)
        if bucketing is None:
            # Buckets are mostly of lengths, which packs do not keep.
            carried = derived.bucket_by() if derived and "pack" not in options else None
            spec = old.bucket_by if old else carried
            bucketing = stored_bucketing(spec) if spec else None
            keeps_buckets = spec is not None and spec == carried
        return cls(splitting, bucketing, keeps_splits, keeps_buckets)

    def origin(self, place: Place) -> Place:
        """What is kept of the place that a record had in another index."""
        split = place.split if self.keeps_splits else TRAIN
        return Place("", split, place.bucket if self.keeps_buckets else "")

    def to_apply(self) -> Mapping[str, Any]:
        """The rules that records must be put through, as arguments of `Shaping`."""
        return {
            "splitting": None if self.keeps_splits else self.splitting,
            "bucket": None if self.keeps_buckets else self.bucketing,
        }


def _given_splitting(options: Options) -> Splitting | None:
    holdout, key = option("holdout"), option("holdout_key")
    if "split_field" in options:
        if "holdout" in options:
            raise ArgumentError(f"Pass {holdout} or {option('split_field')}, not both.")
        return Splitting(options["split_field"])
    if "holdout" in options and "holdout_key" not in options:
        raise ArgumentError(
            f"{holdout} needs {key}: the field whose equal values must stay in one split, such as "
            "an ID, a path or a speaker."
        )
    if "holdout_key" in options and "holdout" not in options:
        raise ArgumentError(f"{key} needs {option('holdout', {'val': 0.01})} or the like.")
    return Splitting(options["holdout_key"], options["holdout"]) if "holdout" in options else None


def _cannot_split(splitting: Splitting | None) -> ArgumentError:
    if splitting is None:
        return ArgumentError(
            "It has no splits, but the index that is to be appended has. Its held-out records "
            "would be trained on. Add that index as a new source."
        )
    return ArgumentError(
        "Its splits came from another index, and it does not have the field that they were made "
        "by, so new records cannot be split alike. Append to that index, and derive this again."
    )
