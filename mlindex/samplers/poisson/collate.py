"""Collating the empty batches that Poisson sampling yields."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from mlindex.errors import ArgumentError
from mlindex.samplers.optional_torch import require_torch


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
