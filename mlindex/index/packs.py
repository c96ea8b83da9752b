"""What a source's fields say about its tokens: which are packed, how, and by which tokenizer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlindex.errors import ArgumentError
from mlindex.index.arrays import Ints, as_numpy, bool_array, int_array, offsets_of, true_flags
from mlindex.index.leaf import decode_blocks
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.index.statistics import read_statistics
from mlindex.index.tree import TreeReader
from mlindex.storage import Location, Pool
from mlindex.wording import option

INPUT_IDS, LABELS, ATTENTION_MASK = "input_ids", "labels", "attention_mask"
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
