"""`Records`: a source's records between two stages, as pieces that apply the earlier ones."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from mlindex.engine.annotations import (
    Annotated,
    Annotations,
    RowSpan,
    Sifted,
    spill_annotations,
    with_rows,
)
from mlindex.engine.pieces import Piece, read_pieces
from mlindex.engine.spills import MARKED, Cells, Place, Route, SortKeys, Spilled, is_light
from mlindex.engine.steps import Cast, Chain, Constant, Mapped, Select, SetField, Step
from mlindex.engine.tasks import Output, Task, grouped
from mlindex.engine.work import Work
from mlindex.errors import ManifestError, unknown
from mlindex.index.arrays import empty_batch, int_array, true_flags
from mlindex.index.fingerprint import Digest
from mlindex.index.packs import check_one_source
from mlindex.index.records import BUCKET, ROW, SOURCE

SPLIT = "__split__"
ORIGIN = "__origin__"  # The path of a record's media file, whatever becomes of its own field.
_WORKING_FIELDS = (ROW, ORIGIN, SOURCE, SPLIT, BUCKET, MARKED)
_MANY_ROWS = 1 << 20  # Python gets through fewer before processes would have started.
# The sampling order depends on these, through `run_rows`.
_SAMPLE_ROWS = (16, 256, 4096)
_SAMPLE_BYTES = 4 << 20


class Filter(Protocol):
    def mask(self, batch: pa.RecordBatch) -> pa.Array:
        """True for the records to keep, and null where it cannot tell."""


class Sifting(NamedTuple):
    """How many records each filter dropped, and how many only because it could not tell."""

    failed: list[int]
    undecided: list[int]


@dataclass(frozen=True)
class Records:
    """Piece i belongs in `places[i]`, unless the fields of `routes` say otherwise.

    Until they are `placed` or `sorted`, pieces are kept one for one, even if they are left empty.
    `size` is a record's bytes, roughly. `costly` records should be read only once, and reading
    `holds_gil` if it is pure Python. `marked` is what the last scatter counted.
    """

    schema: pa.Schema
    pieces: Sequence[Piece]
    places: Sequence[Place]
    size: float = 0
    costly: bool = False
    holds_gil: bool = False
    routes: tuple[Route, ...] = ()
    marked: int = 0

    @classmethod
    def of(cls, schema: pa.Schema, pieces: Sequence[Piece] = ()) -> "Records":
        return cls(schema, pieces, [Place()] * len(pieces))

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def fields(self) -> pa.Schema:
        """`schema` without the fields that only the stages use."""
        return pa.schema([field for field in self.schema if field.name not in _WORKING_FIELDS])

    @property
    def working_fields(self) -> pa.Schema:
        return pa.schema([field for field in self.schema if field.name in _WORKING_FIELDS])

    @property
    def many(self) -> bool:
        """Whether work in Python on each record is worth starting processes for."""
        return self.rows >= (_MANY_ROWS >> 4 if self.costly else _MANY_ROWS)

    def by_place(self) -> dict[Place, list[Piece]]:
        """The pieces that have records."""
        found: dict[Place, list[Piece]] = {}
        for place, piece in zip(self.places, self.pieces, strict=True):
            if piece.rows:
                found.setdefault(place, []).append(piece)
        return found

    def with_pieces(self, placed: Iterable[tuple[Place, Piece]]) -> "Records":
        pairs = list(placed)
        return replace(self, pieces=[one for _, one in pairs], places=[one for one, _ in pairs])

    def in_places(self, wanted: Callable[[Place], bool]) -> "Records":
        pairs = zip(self.places, self.pieces, strict=True)
        return self.with_pieces(pair for pair in pairs if wanted(pair[0]))

    def starts(self, first_row: int = 0) -> Iterator[tuple[int, Piece]]:
        """Each piece after its first row's number."""
        rows = itertools.accumulate((piece.rows for piece in self.pieces), initial=first_row)
        return zip(rows, self.pieces, strict=False)

    def measured(self, work: Work) -> "Records":
        """These records with their `size`, which is found from the first few thousand."""
        if self.size or not self.rows:
            return self
        (size,) = work.each(record_bytes, [Chain(self.pieces).only(self.fields.names)])
        return replace(self, size=max(size, 1))

    def shares(self, work: Work) -> list[Chain]:
        """The pieces, dealt out to tasks by their size. ROW numbers the records from 0."""
        size, shares, row = self.measured(work).size, [], 0
        for group in grouped(filter(lambda p: p.rows, self.pieces), lambda p: p.rows * size):
            shares.append(Chain(group, row))
            row += shares[-1].rows
        return shares

    def mapped(self, step: Step, schema: pa.Schema | None = None) -> "Records":
        schema = step(empty_batch(self.schema)).schema if schema is None else schema
        return replace(self, schema=schema, pieces=[Mapped(piece, step) for piece in self.pieces])

    def numbered(self, first_row: int = 0) -> "Records":
        """These records with ROW, which stays with a record whatever is dropped or moved."""
        pieces = [Chain([piece], row) for row, piece in self.starts(first_row)]
        return replace(self, schema=with_rows(self.schema), pieces=pieces)

    def selected(self, names: Sequence[str]) -> "Records":
        """These records with the fields `names`, and those that the stages use."""
        known = self.fields.names
        for name in set(names) - set(known):
            raise unknown("column", name, known)
        return self.narrowed([*names, *self.working_fields.names])

    def narrowed(self, names: Sequence[str]) -> "Records":
        """These records with exactly the fields `names`."""
        if list(names) == self.schema.names:
            return self
        return self.mapped(Select(tuple(names), tuple(names)))

    def fitted(self, schema: pa.Schema) -> "Records":
        """These records with the types of `schema`, whose fields they must have."""
        if set(schema.names) != set(self.schema.names):
            raise ManifestError(
                f"The new records have the fields {', '.join(self.schema.names):.300}, but the "
                f"source has {', '.join(schema.names):.300}."
            )
        check_one_source([("the source", schema), ("the new records", self.schema)])
        return self if self.schema == schema else self.mapped(Cast(schema), schema)

    def annotated(self, matches: Annotations, schema: pa.Schema) -> "Records":
        """These records with the fields of `matches`, which gives them `schema`."""
        fields = pa.schema([schema.field(name) for name in matches.schema.names[:-1]])
        replaced = tuple(name for name in fields.names if name in self.schema.names)
        pieces = [
            Annotated(piece, row, matches.around(row, row + piece.rows), fields, replaced)
            for row, piece in self.starts()
        ]
        return replace(self, schema=schema, pieces=pieces)

    def sifted(
        self, filters: Sequence[Filter], fields: Sequence[str], work: Work, title: str
    ) -> tuple["Records", Sifting]:
        """What `filters`, which look at `fields`, leave of these records.

        Only the numbers of the dropped rows are spilled, so the records are read again later.
        """
        records = self.measured(work).rereadable(work)
        sifts = [_Sift(work.scratch, one.only(fields), filters) for one in records.shares(work)]
        drops = Annotations(work.scratch, with_rows(pa.schema([])))
        counts = np.zeros((2, len(filters)), np.int64)
        for output in work.outputs(sifts, title):
            spans, sifting = output.result
            drops.add(output.blocks, spans)
            counts += sifting
        pieces = [
            Sifted(piece, row, own) if (own := drops.around(row, row + piece.rows)).rows else piece
            for row, piece in records.starts()
        ]
        return replace(records, pieces=pieces), Sifting(*counts.tolist())

    def rereadable(self, work: Work) -> "Records":
        """These records, spilled first if they are `costly`."""
        if not self.costly:
            return self
        light = is_light(work.scratch, self.size * self.rows)
        copies = [_Copy(work.scratch, Chain(one.pieces), light) for one in self.shares(work)]
        outputs = work.outputs(copies, "Spilling", holds_gil=self.holds_gil and self.many)
        blocks = iter([block for output in outputs for block in output.blocks])
        pieces = []
        for piece in self.pieces:  # No block holds rows of two pieces.
            own, rows = [], 0
            while rows < piece.rows:
                own.append(next(blocks))
                rows += own[-1].node.rows
            pieces.append(Spilled(work.scratch, self.schema, own))
        size = sum(piece.decoded_bytes for piece in pieces) / max(1, self.rows)
        return replace(self, pieces=pieces, size=size, costly=False, holds_gil=False)

    def routed(self, route: Route, step: SetField) -> "Records":
        """These records with the field of `route`, which `step` sets."""
        others = (one for one in self.routes if one.member != route.member)
        return replace(self.mapped(step), routes=(*others, route))

    def with_splits(self, route: Route) -> "Records":
        """These records with SPLIT, which is that of their place if no stage has set it."""
        if SPLIT in self.schema.names:
            return self
        pairs = zip(self.pieces, self.places, strict=True)
        pieces = [Mapped(piece, Constant(SPLIT, (), place.split)) for piece, place in pairs]
        schema = self.schema.append(pa.field(SPLIT, pa.string()))
        return replace(self, schema=schema, pieces=pieces, routes=(*self.routes, route))

    def placed(self, work: Work, title: str) -> "Records":
        """These records in pieces that each belong in one place, and are cheap to read."""
        if not (self.routes or self.costly):
            return self
        gone = {MARKED, *(route.column for route in self.routes)}
        schema = pa.schema([field for field in self.schema if field.name not in gone])
        records = self.measured(work)
        cells = Cells(work, schema, title, size=records.size * records.rows)
        scatters = [
            cells.scatter(share, place, routes=self.routes)
            for place, shares in records._shares_by_place(work)
            for share in shares
        ]
        cells.fill(scatters, holds_gil=self.holds_gil and self.many)
        size = cells.decoded_bytes / max(1, self.rows)
        placed = Records(schema, [], [], size, marked=cells.marked)
        return placed.with_pieces(cells.in_input_order())

    def sorted(
        self, places: Collection[Place], keys: SortKeys, work: Work, title: str
    ) -> "Records":
        """These placed records, with those of each of `places` in the order of `keys`."""
        chosen = self.in_places(places.__contains__).measured(work)
        cells = Cells(work, self.schema, title, keys, chosen.size * chosen.rows)
        scatters = []
        for place, pieces in chosen.by_place().items():
            spilled = [one for one in pieces if isinstance(one, Spilled) and one.keys is None]
            if len(spilled) == len(pieces):
                blocks = (block for piece in spilled for block in piece.blocks)
                cells.add(itertools.repeat((place, "")), blocks)
                continue
            bits = cells.sorting_bits(chosen.size * sum(piece.rows for piece in pieces))
            for group in grouped(pieces, lambda piece: piece.rows * chosen.size):
                scatters.append(cells.scatter(Chain(group), place, bits=bits))
        cells.fill(scatters)
        others = self.in_places(lambda place: place not in places)
        return self.with_pieces(
            [*cells.in_key_order(), *zip(others.places, others.pieces, strict=True)]
        )

    def _shares_by_place(self, work: Work) -> Iterator[tuple[Place, list[Chain]]]:
        """Shares of each stretch of pieces that come from one place."""
        pairs = zip(self.places, self.pieces, strict=True)
        for place, stretch in itertools.groupby(pairs, lambda pair: pair[0]):
            yield place, [Chain(one.pieces) for one in self.with_pieces(stretch).shares(work)]


@dataclass(frozen=True)
class _Sift(Task[tuple[list[RowSpan], Sifting]]):
    """Spills the numbers of the rows that `filters` drop."""

    share: Chain
    filters: Sequence[Filter]

    @property
    def rows(self) -> int:
        return self.share.rows

    def __call__(self) -> Output[tuple[list[RowSpan], Sifting]]:
        counts = np.zeros((2, len(self.filters)), np.int64)

        def dropped(batch: pa.RecordBatch) -> pa.RecordBatch:
            masks = [one.mask(batch) for one in self.filters]
            passed = np.array([true_flags(mask) for mask in masks])
            counts[0] += np.count_nonzero(~passed, axis=1)
            if any(mask.null_count for mask in masks):
                unsure = np.array([true_flags(mask.is_null()) for mask in masks])
                counts[1] += np.count_nonzero(unsure & (passed | unsure).all(axis=0), axis=1)
            rows = np.flatnonzero(~passed.all(axis=0))
            return batch.select([ROW]).take(int_array(rows))

        blocks, spans = spill_annotations(self, map(dropped, self.share.read()))
        return Output(blocks, (spans, Sifting(*counts.tolist())))


@dataclass(frozen=True)
class _Copy(Task[None]):
    piece: Piece
    light: bool = field(compare=False)

    @property
    def rows(self) -> int:
        return self.piece.rows

    def __call__(self) -> Output[None]:
        return Output(self.spill(self.piece.read(), compress=not self.light), None)


def record_bytes(piece: Chain) -> float:
    """The mean size of the first few thousand records, or of fewer if they are large.

    It depends on those records alone, and not on the batches that they come in.
    """
    digest, rows = Digest(), 0
    for whole in read_pieces([piece]):
        batch = whole.select(piece.fields)
        while batch.num_rows:
            stop = next(count for count in _SAMPLE_ROWS if count > rows)
            head, batch = batch[: stop - rows], batch[stop - rows :]
            digest, rows = digest.extended(head), rows + len(head)
            if rows == _SAMPLE_ROWS[-1] or (rows == stop and digest.nbytes >= _SAMPLE_BYTES):
                return digest.nbytes / rows
    return digest.nbytes / rows


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both, if there is one."""
    try:
        schemas = [pa.schema([("", kind)]) for kind in (a, b)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def concatenated(parts: Sequence[tuple[str, Records]]) -> Records:
    """The records of all the named `parts`, which must have the same fields."""
    if not parts:
        raise ManifestError("The index has no sources.")
    check_one_source([(name, part.schema) for name, part in parts])
    first, schema = parts[0][0], parts[0][1].schema
    for name, part in parts[1:]:
        if set(part.schema.names) != set(schema.names):
            raise ManifestError(
                f"They cannot be read as one: {name} has the fields "
                f"{', '.join(part.schema.names):.300}, but {first} has "
                f"{', '.join(schema.names):.300}."
            )
        for at, ours in enumerate(schema):
            theirs = part.schema.field(ours.name).type
            if (kind := common_type(ours.type, theirs)) is None:
                raise ManifestError(
                    f"The field {ours.name!r} holds {theirs} in {name}, but {ours.type} in {first}."
                )
            schema = schema.set(at, ours.with_type(kind))
    pieces = [piece for _, part in parts for piece in part.fitted(schema).pieces]
    places = [place for _, part in parts for place in part.places]
    return Records(schema, pieces, places, max(part.size for _, part in parts))
