"""`Columns`: a batch as a dict of arrays and lists."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlindex.index.records import PADDING

# torch sends each tensor to another process in shared memory of its own. That costs as much as
# copying about this many bytes through the pipe.
_SHARED_BYTES = 256 << 10


class Columns(dict[str, Any]):
    """A batch with `record_format="numpy"` or `"torch"`. Its class tells it from a record.

    It is pickled as whole columns, so a list of a thousand tensors travels as one array.
    """

    @property
    def rows(self) -> int:
        """The number of records."""
        return len(next(iter(self.values()), ()))

    def take(self, rows: Sequence[int]) -> "Columns":
        """A batch of the records at `rows`."""
        rows = list(rows)
        return Columns(
            (name, [column[row] for row in rows] if isinstance(column, list) else column[rows])
            for name, column in self.items()
        )

    def with_padding_column(self) -> "Columns":
        """This batch if it has `__padding__`, or else a copy in which that is all False."""
        return self if PADDING in self else self._marked(False)

    def marked_as_padding(self) -> "Columns":
        """A copy in which `__padding__` is all True."""
        return self._marked(True)

    def _marked(self, padding: bool) -> "Columns":
        marks = np.full(self.rows, padding)
        firsts = (c[0] if isinstance(c, list) and c else c for c in self.values())
        as_tensor = any(map(_is_tensor, firsts))
        return Columns({**self, PADDING: _tensor(marks) if as_tensor else marks})

    def copy(self) -> "Columns":
        return Columns(self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, ([(name, _packed(column)) for name, column in self.items()],)


def split(joined: Any, lengths: Sequence[int]) -> list[Any]:
    """An array, a tensor or a list, cut into parts of `lengths`. Parts of an array are views."""
    if _is_tensor(joined):
        return list(joined.split_with_sizes(lengths))
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [joined[start:stop] for start, stop in bounds]


class _Call:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _packed(column: Any) -> Any:
    """What to pickle in place of `column`. A transform may have put anything there."""
    if _is_tensor(column) and column.nbytes < _SHARED_BYTES:
        try:
            array = column.numpy()
        except (TypeError, RuntimeError):  # NumPy has no such array, as with bfloat16.
            return column
        # Pickle takes several times longer over an array than over its bytes.
        return _Call(_tensor_of_bytes, array.tobytes(), array.dtype.str, array.shape)
    if type(column) is not list:
        return column
    first = next((part for part in column if part is not None), None)
    if not (type(first) in (np.ndarray, list) or _is_tensor(first)):
        return column
    parts = [part for part in column if part is not None]
    if len(set(map(_form, parts))) > 1 or _form(first) is None:
        return column
    if _is_tensor(first) and parts[0].nbytes >= _SHARED_BYTES:  # Joining would be one more copy.
        return column
    if type(first) is list:
        joined: Any = list(itertools.chain.from_iterable(parts))
    else:
        joined = sys.modules["torch"].cat(parts) if _is_tensor(first) else np.concatenate(parts)
    lengths = [None if part is None else len(part) for part in column]
    return _Call(_unpacked, _packed(joined), lengths)


def _unpacked(joined: Any, lengths: Sequence[int | None]) -> list[Any]:
    parts = iter(split(joined, [length for length in lengths if length is not None]))
    return [None if length is None else next(parts) for length in lengths]


def _form(part: Any) -> object:
    """What parts must share to be joined, or None if this one cannot be."""
    if type(part) is list:
        return list
    if (type(part) is np.ndarray or _is_tensor(part)) and part.ndim:
        return part.dtype, part.shape[1:]
    return None


def _is_tensor(value: Any) -> bool:
    """Whether it is a plain, dense tensor. This never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and value.layout is torch.strided


def _tensor(array: np.ndarray[Any, Any]) -> Any:
    import torch

    return torch.from_numpy(array)


def _tensor_of_bytes(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return _tensor(np.ndarray(shape, dtype, bytearray(data)))
