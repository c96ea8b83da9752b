"""Arrow values made from buffers.

`pa.array` and `pa.scalar` import pandas where it is installed, which can delay the first batch by
seconds.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike


def int_array(values: ArrayLike) -> pa.Array:
    numbers = np.ascontiguousarray(values, np.int64)
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def text_scalar(text: str) -> pa.Scalar:
    data = text.encode()
    offsets = np.array([0, len(data)], np.int32)
    return pa.Array.from_buffers(pa.string(), 1, [None, *map(pa.py_buffer, (offsets, data))])[0]
