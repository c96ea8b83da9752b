"""The shuffle: a random order within each partition, by default if the source is large.

Samplers read neighbouring records together, so a large source that is stored in a sorted order
trains a worse model. A record's sort key comes from the seed and its place in the input.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from mlindex.engine.pieces import read_pieces
from mlindex.engine.records import Records
from mlindex.engine.spills import Place, SortKeys
from mlindex.engine.steps import Chain
from mlindex.errors import whole_number
from mlindex.index.fingerprint import Digest
from mlindex.index.root import LARGE_BYTES, LARGE_ROWS
from mlindex.order.hashing import derive_key
from mlindex.stages.base import Context, Flag, Stage
from mlindex.stages.clumps import clump_bits
from mlindex.stages.options import switch

DEFAULT_SEED = 8888


@dataclass(frozen=True)
class Shuffle(Stage):
    """`choice` is None for the default. With `keep_order`, that of another index stays."""

    choice: bool | None = None
    seed: int | None = None
    keep_order: bool | None = None

    name = "shuffle"
    flags = (
        Flag(
            "shuffle",
            None,
            "store all records in a random order (default: a large source's training records)",
            shared=True,
            negation="keep the order of the input",
        ),
        Flag("seed", "N", "the seed of the shuffle and of --repeat (default: 8888)", shared=True),
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        choice, seed = options.get("shuffle"), options.get("seed")
        if isinstance(seed, str) and seed.removeprefix("-").isdecimal():
            seed = int(seed)
        return cls(
            None if choice is None else switch("shuffle", choice),
            None if seed is None else whole_number("seed", seed, None),
        )

    def saved(self) -> Any:
        return dict(self.given())

    @classmethod
    def load(cls, saved: Any) -> Self:
        return cls.parse(saved)

    def continuing(self, stored: Sequence[Self | None]) -> Sequence[Self | None]:
        return [self.after(stored[0]) if stored[0] else self, *stored[1:]]

    def following(self, choice: bool | None, seed: int | None, stages: Container[str]) -> "Shuffle":
        """This stage, for a source that takes over from one with that `choice` and `seed`."""
        return self.after(Shuffle(choice or None if "repeat" in stages else choice, seed))

    def arrange(self, records: Records, context: Context) -> Records:
        seed, places = seed_of(context), self._places(records, context)
        context.shuffled = {one.source for one in places if not context.is_held_out(one.split)}
        if not places:
            if records.rows:
                context.notes.append("not shuffled, so in the order of the input")
            return records
        chosen, bits = records.in_places(places.__contains__), 0
        # An append moves clumps only if the source's lanes expect them.
        may_clump = all(old.clumped for old in context.olds.values()) and not context.wants_shuffle
        if self.choice is None and may_clump and "copy_media" not in context.stages:
            bits = clump_bits(chosen, context.work)
        context.clumped = bits > 0
        how = f", in clumps of {1 << bits} that one request fetches" if bits else ""
        if chosen.rows < records.rows:
            how += f": {chosen.rows:,} training records; the others keep their order"
        context.notes.append(f"shuffled with seed {seed}{how}")
        keys = SortKeys(derive_key("shuffle", seed), clump_bits=bits)
        return records.sorted(places, keys, context.work, f"Shuffling {context.name}")

    def _places(self, records: Records, context: Context) -> set[Place]:
        if self.choice is False or (self.keep_order and not context.wants_shuffle):
            return set()
        found = records.by_place()
        if self.choice:
            return set(found)
        training: dict[str, list[Place]] = defaultdict(list)
        for place in found:
            if not context.is_held_out(place.split):
                training[place.source].append(place)
        if context.wants_shuffle is not None:
            return {one for some in training.values() for one in some if context.wants_shuffle}
        checks = []
        for source, places in training.items():
            old = context.olds.get(source)
            had = [p for p in old.partitions if not old.is_held_out(p.split)] if old else []
            new = Chain([piece for place in places for piece in found[place]])
            room = (
                LARGE_ROWS - sum(p.rows for p in had),
                LARGE_BYTES - sum(p.decoded_bytes for p in had),
            )
            checks.append(partial(_exceeds, new.only(records.fields.names), *room))
        verdicts = zip(training.values(), context.work.journal.run(checks), strict=True)
        return {place for places, is_large in verdicts if is_large for place in places}


def seed_of(context: Context) -> int:
    stage = context.stages.get(Shuffle.name)
    return stage.seed if isinstance(stage, Shuffle) and stage.seed is not None else DEFAULT_SEED


def _exceeds(piece: Chain, rows: int, size: int) -> bool:
    """Whether `piece` has more than so many rows or bytes, however it is cut into batches."""
    if piece.rows > rows:
        return True
    digest = Digest()
    for batch in read_pieces([piece]):
        digest = digest.extended(batch.select(piece.fields))
        if digest.nbytes > size:
            return True
    return False
