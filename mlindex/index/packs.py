"""Tokens and packs: what a source's fields say of them, and the rows that a causal model takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.index.arrays import (
    Ints,
    as_numpy,
    bool_array,
    int_array,
    offsets_of,
    take,
    true_flags,
    with_column,
)
from mlindex.index.leaf import decode_blocks
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.index.statistics import read_statistics
from mlindex.index.tree import TreeReader
from mlindex.storage import Location, Pool
from mlindex.wording import option

INPUT_IDS, LABELS, ATTENTION_MASK = "input_ids", "labels", "attention_mask"
POSITION_IDS = "position_ids"
IGNORED = -100  # The label that a loss leaves out.

# A field's metadata gives its role: token ids, a packed list, the lengths of a pack's pieces, or a
# value for each piece.
ROLE = b"mlindex.role"
TOKENS, PACKED, SEQ_LENS, KEPT = b"tokens", b"packed", b"seq_lens", b"kept"
# Token ids also have a digest of their vocabulary, a space, and the tokenizer's name.
TOKENIZER = b"mlindex.tokenizer"
# The list that `--pack` named has the text of that option.
PACKING = b"mlindex.packing"

_TOKEN_COUNTS = "sum(seq_lens)"
_SAMPLED_BLOCKS = 32


class PackFields(NamedTuple):
    """The fields of packs. `tokens` is one of the `lists`, which all have `length` values.

    `packing` is the text of `--pack`, or is empty.
    """

    length: int
    tokens: str
    lists: Sequence[str]
    seq_lens: str
    kept: Sequence[str]
    packing: str

    @classmethod
    def of(cls, schema: pa.Schema) -> "PackFields | None":
        """None if the records are not packs."""
        lists, seq_lens = _with_role(schema, PACKED), _with_role(schema, SEQ_LENS)
        if not (lists and seq_lens):
            return None
        named = [name for name in lists if PACKING in schema.field(name).metadata]
        tokens = schema.field(named[0] if named else INPUT_IDS if INPUT_IDS in lists else lists[0])
        if not pa.types.is_fixed_size_list(tokens.type):
            return None
        length, packing = tokens.type.list_size, tokens.metadata.get(PACKING, b"").decode()
        return cls(length, tokens.name, lists, seq_lens[0], kept_fields(schema), packing)


class TokenizerMark(NamedTuple):
    """What made a field's ids: a digest of its vocabulary, if that is known, and its name."""

    vocabulary: str
    name: str

    @classmethod
    def of(cls, field: pa.Field) -> "TokenizerMark | None":
        stored = (field.metadata or {}).get(TOKENIZER)
        return None if stored is None else cls(*stored.decode().split(" ", 1))

    def on(self, field: pa.Field) -> pa.Field:
        return field.with_metadata({**(field.metadata or {}), TOKENIZER: " ".join(self)})

    def agrees_with(self, other: "TokenizerMark") -> bool:
        if self.vocabulary and other.vocabulary:
            return self.vocabulary == other.vocabulary
        return self.name == other.name


def kept_fields(schema: pa.Schema) -> list[str]:
    """The lists that have a value for each piece of a pack."""
    return _with_role(schema, KEPT)


def labels_name(tokens: str) -> str:
    """The labels of `input_ids` are `labels`, and those of `chosen_ids` are `chosen_labels`."""
    return LABELS if tokens == INPUT_IDS else f"{tokens.removesuffix('_ids')}_{LABELS}"


def marked_schema(source: SourceMeta) -> pa.Schema:
    """The source's schema, with the tokenizer and the packing that format 2 has in its recipe."""
    schema, packs = source.schema, PackFields.of(source.schema)
    lines = (line.partition(" ") for line in source.recipe)
    given, marks = {flag: value.strip("'\"") for flag, _, value in lines}, {}
    if "--tokenize" in given and not any(map(TokenizerMark.of, schema)):
        marks[TOKENIZER] = " " + given["--tokenize"].partition("=")[2].partition(",eos=")[0]
    if "--pack" in given:
        marks[PACKING] = given["--pack"]
    for field in map(schema.field, [packs.tokens] if packs else _with_role(schema, TOKENS)):
        marked = field.with_metadata({**marks, **field.metadata})
        schema = schema.set(schema.get_field_index(field.name), marked)
    return schema


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind))


def sums(lists: pa.Array, values: Ints) -> Ints:
    """For each of `lists`, the sum of its part of `values`, which match the flattened lists."""
    offsets = offsets_of(lists)
    before: Ints = np.concatenate([[0], values.cumsum()])[offsets - offsets[0]]
    return np.diff(before)


def piece_lengths(seq_lens: pa.Array) -> Ints:
    return as_numpy(seq_lens.flatten().cast(pa.int64()), np.int64)


def piece_bounds(seq_lens: pa.Array, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each piece starts and stops, if rows of `length` tokens are laid end to end."""
    lengths = piece_lengths(seq_lens)
    room = length - sums(seq_lens, lengths)
    stops = lengths.cumsum() + np.repeat(room.cumsum() - room, np.diff(offsets_of(seq_lens)))
    return stops - lengths, stops


def any_piece(kept: pa.Array, matches: pa.Array) -> pa.Array:
    """Which packs have a piece that `matches`, which is a mask of `kept.flatten()`."""
    return bool_array(sums(kept, true_flags(matches).astype(np.int64)) > 0)


def token_counts(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    """For the statistics of packs, each one's tokens without the padding."""
    if (packs := PackFields.of(batch.schema)) is None:
        return {}
    seq_lens = batch[packs.seq_lens]
    return {_TOKEN_COUNTS: int_array(sums(seq_lens, piece_lengths(seq_lens)))}


def real_tokens(folder: Location, source: SourceMeta, field: str) -> dict[str | None, int] | None:
    """Each bucket's tokens without the padding, if `field` is `len(NAME)` of a packed list."""
    packs = PackFields.of(source.schema)
    if packs is None or field.replace(" ", "") not in [f"len({name})" for name in packs.lists]:
        return None
    statistics, found = read_statistics(folder, source), {}
    for partition in source.partitions:
        if counts := statistics.get(partition.fingerprint, {}).get(_TOKEN_COUNTS):
            found[partition.bucket] = int(counts.total)
        else:
            found[partition.bucket] = _estimated_tokens(folder, source.schema, partition, packs)
    return found


def check_drawn_tokenizers(sources: Iterable[SourceMeta], columns: Sequence[str] | None) -> None:
    fields = [
        (repr(source.name), field)
        for source in sources
        for field in marked_schema(source)
        if columns is None or field.name in columns
    ]
    advice = (
        f"Draw only one of them with {option('select_sources')}, or build both with one "
        f"tokenizer. If they do belong together, pass {option('mix_tokenizers', True)}."
    )
    _check_tokenizers(fields, advice)


def check_one_source(parts: Sequence[tuple[str, pa.Schema]]) -> None:
    """Refuse named `parts` whose tokens cannot share a source."""
    fields = [(name, field) for name, schema in parts for field in schema]
    _check_tokenizers(fields, "Keep them as two sources, or build both with one tokenizer.")
    lengths = {packs.length: name for name, schema in parts if (packs := PackFields.of(schema))}
    if len(lengths) > 1:
        found = " and ".join(f"{length:,} in {name}" for length, name in lengths.items())
        raise ArgumentError(f"Packs have a length of {found}. Keep them as two sources.")


def _check_tokenizers(fields: Iterable[tuple[str, pa.Field]], advice: str) -> None:
    """Refuse to mix one field's ids from two vocabularies. Each field follows its owner's name."""
    seen = defaultdict[str, dict[TokenizerMark, str]](dict)
    for name, field in fields:
        if (mark := TokenizerMark.of(field)) is None:
            continue
        for other, owner in seen[field.name].items():
            if not mark.agrees_with(other):
                mean = "mean" if mark.vocabulary and other.vocabulary else "may mean"
                raise ArgumentError(
                    f"The {field.name} of {owner} were made by {other.name}, and those of "
                    f"{name} by {mark.name}, whose ids {mean} other tokens. {advice}"
                )
        seen[field.name].setdefault(mark, name)


def _estimated_tokens(
    folder: Location, schema: pa.Schema, partition: PartitionMeta, packs: PackFields
) -> int:
    """For packs of format 2, whose statistics lack the count. Up to 32 blocks, it is exact."""
    tree = TreeReader(folder)
    rows = (2 * np.arange(_SAMPLED_BLOCKS) + 1) * partition.rows // (2 * _SAMPLED_BLOCKS)
    if partition.rows <= _SAMPLED_BLOCKS * partition.run_rows:
        rows = np.arange(partition.rows)
    nodes = [found.node for found in tree.find(partition.top, rows)]
    with Pool(_SAMPLED_BLOCKS) as pool:
        data = pool.in_order(tree.read, [[node] for node in nodes])
        blocks = decode_blocks(schema, nodes, data, [packs.seq_lens])
    tokens = sum(int(piece_lengths(block[packs.seq_lens]).sum()) for block in blocks)
    return tokens * partition.rows // sum(node.rows for node in nodes)


def _with_role(schema: pa.Schema, role: bytes) -> list[str]:
    return [field.name for field in schema if (field.metadata or {}).get(ROLE) == role]


def as_rows(records: pa.RecordBatch, packs: PackFields, length: int) -> pa.RecordBatch:
    """The packs in rows of `length` tokens, with labels that are right for those rows.

    Until a batch is cut, its `position_ids` hold the lengths of each pack's pieces.
    """
    if length < packs.length:
        records = _cut(records, packs, length)
    for name in {LABELS, labels_name(packs.tokens)} & {*packs.lists} & {*records.schema.names}:
        records = with_column(records, name, _labels(records, name, packs, length))
    return records


def _cut(records: pa.RecordBatch, packs: PackFields, length: int) -> pa.RecordBatch:
    rows_each, names = packs.length // length, records.schema.names
    starts, stops = piece_bounds(records[POSITION_IDS], packs.length)
    # A piece becomes one for each row that it reaches into. `owners` are the old pieces' numbers.
    counts = (stops - 1) // length - starts // length + 1
    owners = np.repeat(np.arange(len(starts)), counts)
    rows = starts[owners] // length + np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    lengths = np.minimum(stops[owners], (rows + 1) * length)
    lengths -= np.maximum(starts[owners], rows * length)
    firsts = rows.searchsorted(np.arange(len(records) * rows_each + 1))
    offsets = int_array(firsts).cast(pa.int32())
    seq_lens = pa.ListArray.from_arrays(offsets, int_array(lengths).cast(pa.int32()))
    columns = {POSITION_IDS: seq_lens, packs.seq_lens: seq_lens}
    for name in set(names) - set(columns):
        column = records[name]
        if name in packs.kept:
            values = take(column.flatten(), owners)
            columns[name] = pa.ListArray.from_arrays(offsets, values)
        elif name in packs.lists and column.type != pa.null():  # Lent tokens are null.
            columns[name] = pa.FixedSizeListArray.from_arrays(column.flatten(), length)
        else:
            columns[name] = take(column, np.arange(len(records)).repeat(rows_each))
    return pa.RecordBatch.from_arrays([columns[name] for name in names], names)


def _labels(records: pa.RecordBatch, name: str, packs: PackFields, length: int) -> pa.Array:
    """Nothing is predicted in the padding, nor a piece's first token from the piece before it.

    A first label that differs from its token stays: such labels have been shifted, or are classes.
    """
    labels, seq_lens = records[name].flatten(), records[POSITION_IDS]
    if not pa.types.is_integer(labels.type):
        return records[name]
    if pa.types.is_unsigned_integer(labels.type):
        labels = labels.cast(pa.int64())
    ignored = (np.arange(length) >= sums(seq_lens, piece_lengths(seq_lens))[:, None]).ravel()
    starts, _ = piece_bounds(seq_lens, length)
    tokens = records[packs.tokens].flatten() if packs.tokens in records.schema.names else labels
    ignored[starts] = true_flags(pc.equal(take(labels, starts), take(tokens, starts)))
    mended = pc.if_else(bool_array(ignored), int_array([IGNORED]).cast(labels.type)[0], labels)
    return pa.FixedSizeListArray.from_arrays(mended, length)


def positions(seq_lens: pa.Array, length: int) -> Callable[[int, int], NDArray[np.int64]]:
    """For rows from a start to a stop, each token's position in its piece or in the padding."""
    offsets, lengths = offsets_of(seq_lens), piece_lengths(seq_lens)
    offsets = offsets - offsets[0]
    lengths = np.insert(lengths, offsets[1:], length - sums(seq_lens, lengths))
    # Row i now has pieces firsts[i] to firsts[i + 1], and `starts` count in their row.
    firsts = (offsets + np.arange(len(offsets))).tolist()
    narrow = np.min_scalar_type(length)  # It is widened last, so that less memory is touched.
    starts = ((lengths.cumsum() - lengths) % length).astype(narrow)
    places = np.arange(length, dtype=narrow)

    def cut(start: int, stop: int) -> NDArray[np.int64]:
        pieces = slice(firsts[start], firsts[stop])
        found: Ints = starts[pieces].repeat(lengths[pieces]).reshape(stop - start, length)
        np.subtract(places, found, out=found)
        return found.astype(np.int64)

    return cut


def with_positions(records: pa.RecordBatch, length: int) -> pa.RecordBatch:
    """Rows of `length` tokens with their `position_ids`. A length of 0 says that they have none."""
    if not length:
        return records
    values = int_array(positions(records[POSITION_IDS], length)(0, len(records)).ravel())
    return with_column(records, POSITION_IDS, pa.FixedSizeListArray.from_arrays(values, length))
