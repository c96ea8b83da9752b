"""From records and batches of tokens to what a model of Transformers takes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

from mlindex.errors import ArgumentError
from mlindex.index.packs import ATTENTION_MASK, IGNORED, INPUT_IDS, LABELS, POSITION_IDS
from mlindex.loading.collation import SEQ_LENS, collate

_OF_PACKS = (POSITION_IDS, SEQ_LENS)


def model_inputs(batch: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """A causal model's arguments for a batch of packs, as in `model(**model_inputs(batch))`.

    They keep attention inside each document with every back end. If the packs have no `labels`,
    every token is a target except the padding and each document's first.
    """
    for name in (INPUT_IDS, POSITION_IDS, LABELS if LABELS in batch else SEQ_LENS):
        if name not in batch:
            raise ArgumentError(
                f"A batch of packs needs {name!r}, and this one has {sorted(batch)}. Keep it in "
                "the sampler's `columns`, and in what a transform returns."
            )
    ids, positions, labels = (
        torch.as_tensor(values, dtype=torch.int64, device=device)
        for values in (batch[INPUT_IDS], batch[POSITION_IDS], batch.get(LABELS, batch[INPUT_IDS]))
    )
    begins, length = positions == 0, ids.shape[1]  # (rows, length)
    begins[:, 0] = True
    ignored = begins & (labels == ids)  # A label that was shifted already is another token.
    if SEQ_LENS in batch:
        filled = ids.new_tensor([int(sum(lengths)) for lengths in batch[SEQ_LENS]])
        ignored |= torch.arange(length, device=ids.device) >= filled[:, None]
    # The other back ends find the documents from `position_ids`, if there is no mask and no cache.
    # FlashAttention does that only in a batch of one row, so it is told where they begin.
    bounds = torch.cat([begins.flatten().nonzero()[:, 0], ids.new_tensor([ids.numel()])]).int()
    return {
        INPUT_IDS: ids,
        POSITION_IDS: positions,
        LABELS: labels.masked_fill(ignored, IGNORED),
        "use_cache": False,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": length,
        "max_length_k": length,
    }


def holds_packs(fields: Mapping[str, Any]) -> bool:
    """Whether a record or a batch has documents that only `position_ids` tell apart."""
    if INPUT_IDS not in fields or POSITION_IDS not in fields:
        return False
    # The sampler's `columns` may have left `seq_lens` out. Pictures have positions on several axes.
    has_one_axis = getattr(fields[POSITION_IDS], "ndim", 1) <= 2
    return SEQ_LENS in fields or (has_one_axis and ATTENTION_MASK not in fields)


def for_model(fields: Mapping[str, Any], keys: Collection[str] | None) -> dict[str, Any]:
    """Those of `keys`, or else all but a sampler's own, such as `__source__`."""
    return {
        name: value
        for name, value in fields.items()
        if (name in keys if keys is not None else not name.startswith("__"))
    }


class Collator:
    """A Loader's `collate_fn` for the Trainer, for batches of any record format.

    Args:
        given: The user's data collator, which gets a list of records, as it would from a dataset.
        default: The Trainer's own, for what needs none of our rules.
        keys: The fields that the model takes, or None for all.
        pad_id: The token that fills a batch of unpacked documents.
    """

    def __init__(
        self,
        given: Callable[[Any], Any] | None,
        default: Callable[[Any], Any] | None,
        keys: Collection[str] | None,
        pad_id: int,
    ) -> None:
        self._given, self._default, self._keys, self._pad_id = given, default, keys, pad_id

    def __call__(self, items: Any) -> Any:
        if isinstance(items, pa.RecordBatch):
            items = items.to_pylist()
        if isinstance(items, Mapping):
            if self._given is None and not isinstance(items.get(INPUT_IDS), list):
                return self._columns(items)
            items = _records(items)
        if not isinstance(items[0], Mapping):
            return (self._given or self._default or collate)(items)
        records = [for_model(record, self._keys) for record in items]
        if holds_packs(items[0]) and len({len(item[INPUT_IDS]) for item in items}) == 1:
            return self._packs(items, records)
        if self._given is not None:
            return dict(self._given(records))
        if self._default is not None and not isinstance(records[0].get(LABELS), list):
            return dict(self._default(records))  # A tokenizer's padding leaves labels as they are.
        return _with_labels(self._padded(records))

    def _columns(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        kept = for_model(batch, self._keys)
        if holds_packs(batch):
            kept |= {name: batch[name] for name in _OF_PACKS if name in batch}
        arrays = {name: v for name, v in kept.items() if isinstance(v, np.ndarray)}
        return _with_labels(kept | {name: torch.as_tensor(v) for name, v in arrays.items()})

    def _packs(self, packs: list[Any], records: list[dict[str, Any]]) -> dict[str, Any]:
        # A collator would trip over `seq_lens`, and may make positions that know no documents.
        for record in records:
            record.pop(SEQ_LENS, None)
        batch = dict((self._given or collate)(records))
        positions = torch.as_tensor(np.array([pack[POSITION_IDS] for pack in packs]))
        if INPUT_IDS not in batch or batch[INPUT_IDS].shape != positions.shape:
            raise ArgumentError(
                "The data_collator has changed the shape of a batch of packs, so their documents "
                "cannot be told apart. Packs need no data_collator: leave it out."
            )
        batch[POSITION_IDS] = positions
        if SEQ_LENS in packs[0]:
            batch[SEQ_LENS] = [pack[SEQ_LENS] for pack in packs]
        if getattr(batch.get(ATTENTION_MASK), "ndim", 0) == 2:
            del batch[ATTENTION_MASK]
        return batch

    def _padded(self, records: list[dict[str, Any]]) -> dict[str, Any]:
        """A batch in which the lists of tokens are filled up to the longest."""
        lengths = [len(record.get(INPUT_IDS, ())) for record in records]
        columns = {}
        if len(set(lengths)) > 1:
            columns[ATTENTION_MASK] = [[1] * length for length in lengths]
        for name, first in records[0].items():
            values = [record[name] for record in records]
            if isinstance(first, list) and (name == LABELS or list(map(len, values)) == lengths):
                columns[name] = values
        fills = {INPUT_IDS: self._pad_id, LABELS: IGNORED}
        batch = {
            name: pad_sequence(list(map(torch.as_tensor, rows)), True, fills.get(name, 0))
            for name, rows in columns.items()
        }
        others = [{n: v for n, v in record.items() if n not in batch} for record in records]
        return batch | dict(collate(others))


def _with_labels(batch: dict[str, Any]) -> dict[str, Any]:
    if "label" in batch:  # As the Trainer's default collator does.
        batch.setdefault(LABELS, batch.pop("label"))
    return batch


def _records(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The rows of a batch. Numbers and lists of them are Python's, as in any other record."""

    def plain(value: Any) -> Any:
        is_flat = isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim <= 1
        return value.tolist() if is_flat else value

    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(plain, row), strict=True)) for row in rows]
