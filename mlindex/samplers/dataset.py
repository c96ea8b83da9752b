"""The dataset that goes with a sampler of records."""

from collections.abc import Callable
from typing import Any


class RecordDataset:
    """Receives each record as its "index", in the loader's workers, and returns it transformed."""

    def __init__(self, transform: Callable[[Any], Any] | None = None) -> None:
        self.transform = transform

    def __getitem__(self, record: Any) -> Any:
        return record if self.transform is None else self.transform(record)
