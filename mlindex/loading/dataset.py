"""The dataset that goes with a sampler of records: it reads their files and transforms them."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, MlindexError, unknown
from mlindex.index.records import PADDING, ROW, SOURCE, python_values
from mlindex.loading.fetching import Fetcher
from mlindex.samplers.optional_torch import Dataset
from mlindex.storage import StorageOptions
from mlindex.stream.options import ReadOptions

OnError: TypeAlias = Literal["raise", "skip"]
BYTES = "__bytes__"

_DEFAULT_READ = ReadOptions()
_MOST_LOST_BATCHES = 100
_log = logging.getLogger("mlindex")


class _NoLengthError(MlindexError, TypeError):
    """Frameworks take a TypeError from `len()` to mean that a dataset has no length."""


class RecordDataset(Dataset[Any]):
    """Receives each record as its "index", in the loader's workers, and returns it transformed.

    Args:
        transform: Makes an item of a record. With `record_format="arrow"` it gets a whole batch.
        fetch: The field that holds a record's path or URL, or a list of them. The content becomes
            the record's `__bytes__`. Given a list of fields, that is a dict by field.
        storage_options: fsspec's options for the files, or `{protocol: options}`.
        on_error: What to do if a file or `transform` fails. "skip" logs the record and leaves it
            out. A batch that would be empty gets one good record, marked `__padding__`.
        spare: That good record. By default it is the last one that this worker loaded.
        read: Its `concurrency`, `retries`, `timeout` and `deadline` apply to the files.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any] | None = None,
        *,
        fetch: str | Sequence[str] | None = None,
        storage_options: StorageOptions | None = None,
        on_error: OnError = "raise",
        spare: Any = None,
        read: ReadOptions = _DEFAULT_READ,
    ) -> None:
        if transform is not None and not callable(transform):
            raise ArgumentError(
                f"transform must be a function, not of type {type(transform).__name__}. "
                "The index goes to the sampler."
            )
        if on_error not in get_args(OnError):
            raise unknown("on_error", on_error, get_args(OnError))
        if spare is not None and on_error != "skip":
            raise ArgumentError("spare is used only with on_error='skip'.")
        self.transform, self._skips = transform, on_error == "skip"
        self._fetcher = Fetcher(fetch, storage_options, read)
        self._spare, self._last_good, self._lost_batches = spare, None, 0
        self._skipped_records = 0

    @property
    def skipped(self) -> int:
        """How many records this copy has skipped. Each of a loader's workers has its own copy."""
        return self._skipped_records

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]  # Or a loader would bypass it.

    def __getitem__(self, record: Any) -> Any:
        return self._batch(record) if _is_arrow(record) else self._batch([record])[0]

    def __getitems__(self, records: Any) -> Any:
        """A batch's items, in order. Its files are read concurrently."""
        return self._batch(records)

    def __len__(self) -> int:
        raise _NoLengthError(
            "A RecordDataset has no length, because its records come from a sampler: use "
            "DataLoader(dataset, batch_sampler=sampler). If a framework asked, it is replacing "
            "that sampler. In Lightning, pass use_distributed_sampler=False. In a Transformers "
            "Trainer, return your own loader from get_train_dataloader."
        )

    def __bool__(self) -> bool:
        return True

    def _batch(self, records: Any) -> Any:
        skipped: list[str] | None = [] if self._skips else None
        items, good = self._load(records, skipped)
        if skipped is None or not len(records):
            return items
        if good is not None:
            self._last_good, self._lost_batches = good, 0
            return items
        self._lost_batches += 1
        spare = self._last_good if self._spare is None else self._spare
        if spare is None:
            raise MlindexError(
                "Every record of a batch failed, and this worker has loaded none that could stand "
                f"in. If that is bad luck, pass a good record as spare. The last was {skipped[-1]}"
            )
        if self._lost_batches >= _MOST_LOST_BATCHES:
            raise MlindexError(
                f"Every record failed in {self._lost_batches} batches in a row. "
                f"The last was {skipped[-1]}"
            )
        # It is read again, so that an outage stops the run rather than train it on one record.
        return self._load(_padding(spare, arrow=_is_arrow(records)), None)[0]

    def _load(self, records: Any, skipped: list[str] | None) -> tuple[Any, Any]:
        """The items, and a record that loaded. Failures go to `skipped`, or else are raised."""
        if _is_arrow(records):
            return self._load_arrow(records, skipped)
        items, good = [], None
        with self._fetcher.reading(records) as contents:
            for record, content in zip(records, contents, strict=True):
                try:
                    given = {**record, BYTES: content()} if content else record
                    if given is record and self._skips:  # A spare must be as it came.
                        given = copy.copy(record)
                    items.append(given if self.transform is None else self.transform(given))
                    good = record
                except Exception as error:
                    if not self._skipped(error, self._named(record), skipped):
                        raise
        return items, good

    def _load_arrow(self, batch: pa.RecordBatch, skipped: list[str] | None) -> tuple[Any, Any]:
        given = batch
        if self._fetcher.fields:
            records, kept = _rows(batch, [*self._fetcher.fields, SOURCE, ROW]), {}
            with self._fetcher.reading(records) as contents:
                for number, content in enumerate(contents):
                    try:
                        kept[number] = content() if content else None
                    except Exception as error:
                        if not self._skipped(error, self._named(records[number]), skipped):
                            raise
            if records and not kept:
                return None, None
            column = pa.array(list(kept.values()), self._fetcher.arrow_type(batch.schema))
            batch = batch if len(kept) == len(batch) else batch.take(list(kept))
            given = batch.append_column(BYTES, column)
        try:
            return given if self.transform is None else self.transform(given), batch[:1]
        except Exception as error:
            first = self._named(_rows(batch[:1], batch.schema.names)[0])
            if not self._skipped(error, f"the batch that begins with {first}", skipped):
                raise
            self._skipped_records += len(batch) - 1
        return None, None

    def _skipped(self, error: Exception, name: str, skipped: list[str] | None) -> bool:
        """Log `error` and say so, or else have it name the record."""
        if skipped is None or isinstance(error, MissingExtraError):
            if isinstance(error, MlindexError):
                error.args = (f"Could not load {name}: {error}",)
            else:
                error.add_note(f"While loading {name}.")
            return False
        skipped.append(f"{name}: {self._fetcher.redact(f'{type(error).__name__}: {error}')}")
        self._skipped_records += 1
        _log.warning("Skipped %s", skipped[-1])
        return True

    def _named(self, record: Any) -> str:
        if isinstance(record, Mapping):
            if SOURCE in record and ROW in record:
                return f"row {record[ROW]} of source {record[SOURCE]!r}"
            record = {name: record[name] for name in self._fetcher.fields} or record
        return f"the record {self._fetcher.redact(repr(record)):.300}"


def _is_arrow(value: object) -> bool:
    return isinstance(value, pa.RecordBatch)


def _rows(batch: pa.RecordBatch, names: Sequence[str]) -> list[dict[str, Any]]:
    """The batch as records. Only the fields in `names` have their values."""
    records = [dict.fromkeys(batch.schema.names) for _ in range(len(batch))]
    for name in set(names) & set(batch.schema.names):
        for record, value in zip(records, python_values(batch[name]), strict=True):
            record[name] = value
    return records


def _padding(spare: Any, *, arrow: bool) -> Any:
    """A batch of `spare` alone, marked as the samplers mark a repeat."""
    if not arrow:
        return [{**spare, PADDING: True} if isinstance(spare, Mapping) else spare]
    batch = spare if _is_arrow(spare) else pa.RecordBatch.from_pylist([spare])
    marked = PADDING in batch.schema.names
    return batch if marked else batch.append_column(PADDING, pa.array([True]))
