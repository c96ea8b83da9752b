"""From a list of items to a batch, as torch does it, but minding lists, nulls and empty batches."""

import copy
import dataclasses
import reprlib
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError
from mlindex.index.packs import POSITION_IDS
from mlindex.index.records import PADDING
from mlindex.samplers.optional_torch import require_torch
from mlindex.storage.web_records import WebRecord
from mlindex.wording import printable

SEQ_LENS = "seq_lens"
_PLAIN = (bool, int, float, str, bytes, dict, type(None))


def collate(items: Sequence[Any], path: tuple[str, ...] = ()) -> Any:
    """torch's `default_collate`, except in the fields of dicts.

    There a list of numbers becomes one row of a tensor, where torch would transpose the lists.
    Text and other lists stay a list with an entry for each record, None included. So do the
    lists of a pack that have an entry for each of its documents.
    """
    first = items[0]
    if type(first) in (dict, WebRecord) and all(isinstance(item, Mapping) for item in items):
        if any(PADDING in item for item in items):
            items = [{**item, PADDING: item.get(PADDING, False)} for item in items]
            first = items[0]
        for item in items:
            if item.keys() != first.keys():
                name = min(map(str, item.keys() ^ first.keys()))
                fix = "Pick common fields with `columns`, or fill it in a transform"
                raise _failure((*path, name), "only some records have it", fix)
        columns, ragged = {key: [item[key] for item in items] for key in first}, _ragged(first)
        return {
            key: column if key in ragged else collate(column, (*path, str(key)))
            for key, column in columns.items()
        }
    torch = require_torch("Collating dicts, without record_format='numpy' or a collate_fn,")
    known = [item for item in items if item is not None]
    leaf = next((found for found in map(_first_leaf, known) if found is not None), None)
    is_list = bool(path and known) and isinstance(known[0], list)
    holds_numbers = type(leaf) in (bool, int, float)
    stays_a_list = not holds_numbers and isinstance(leaf, _PLAIN if is_list else str | bytes)
    if path and (stays_a_list or not known):
        return list(items)
    if len(known) < len(items):
        fix = "Fill it in a transform, or leave it out with `columns`"
        raise _failure(path, "it is None in some records", fix)
    try:
        if is_list and holds_numbers:
            return torch.from_numpy(np.array(items))
        return torch.utils.data.default_collate(list(items))
    except (TypeError, ValueError, RuntimeError, KeyError, OverflowError) as error:
        shapes = {getattr(item, "shape", None) or _length(item) for item in items}
        if len(shapes) > 1:
            fix = "Pad or crop it in a transform, or draw with record_format='torch'"
            raise _failure(path, "its size differs between records", fix) from error
        fault = f"torch cannot stack values such as {reprlib.repr(first)}"
        fix = "Convert it in a transform, or leave it out with `columns`"
        raise _failure(path, fault, fix) from error


def _ragged(record: Mapping[str, Any]) -> set[str]:
    """If it is a pack, its lists that are not one value for each token."""
    if POSITION_IDS not in record or SEQ_LENS not in record:
        return set()
    tokens = len(record[POSITION_IDS])
    lists = (name for name, value in record.items() if isinstance(value, list))
    return {name for name in lists if name == SEQ_LENS or len(record[name]) != tokens}


def _first_leaf(value: Any) -> Any:
    while isinstance(value, list):
        value = value[0] if value else None
    return value


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) else None


def _failure(path: tuple[str, ...], fault: str, fix: str) -> ArgumentError:
    name = f"The field {'.'.join(path)!r}" if path else "The dataset's item"
    return ArgumentError(
        printable(f"{name} cannot be collated: {fault}. {fix}, or pass a collate_fn.")
    )


class EmptyBatchCollator:
    """A `collate_fn` that gives an empty batch the structure of a full one, with no rows.

    It learns that structure at once, so the first batch may be empty, in any worker. It keeps
    none of the example's values.

    Args:
        example: An item as the dataset returns it, such as `dataset[0]`.
        collate_fn: Collates all other batches, with the batch first. By default it is torch's.
    """

    def __init__(self, example: Any, collate_fn: Callable[[list[Any]], Any] | None = None) -> None:
        if collate_fn is None:
            collate_fn = require_torch("The default collate_fn").utils.data.default_collate
        self.collate_fn = collate_fn
        self._empty = _emptied(collate_fn([example]), collate_fn([example, example]), "batch")

    def __call__(self, items: list[Any]) -> Any:
        return self.collate_fn(items) if len(items) else copy.deepcopy(self._empty)


def _emptied(one: Any, two: Any, path: str) -> Any:
    """A batch of no items, from batches of one and two. What grows between them is the batch."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(one, torch.Tensor)
    if (is_tensor or isinstance(one, np.ndarray)) and one.ndim and (len(one), len(two)) == (1, 2):
        # A slice would still hold the example's memory.
        return one.new_empty((0, *one.shape[1:])) if is_tensor else one[:0].copy()
    if one is None:
        return None
    if isinstance(one, Mapping):
        values = {key: _emptied(one[key], two[key], f"{path}[{key!r}]") for key in one}
        if not isinstance(one, MutableMapping):
            return values
        one = copy.copy(one)
        one.update(values)
        return one
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one)]
        values = {n: _emptied(getattr(one, n), getattr(two, n), f"{path}.{n}") for n in names}
        return dataclasses.replace(one, **values)
    if isinstance(one, list | tuple):
        return _emptied_sequence(one, two, path)
    raise ArgumentError(
        f"{path} ({type(one).__name__}) does not have one row for each item, so its empty form is "
        "not known. Handle the empty list in your own collate_fn instead."
    )


def _emptied_sequence(one: Sequence[Any], two: Sequence[Any], path: str) -> Any:
    kind: Any = type(one)
    if len(one) != len(two):
        return kind()
    parts = [_emptied(a, b, f"{path}[{n}]") for n, (a, b) in enumerate(zip(one, two, strict=True))]
    return kind(*parts) if hasattr(one, "_fields") else kind(parts)
