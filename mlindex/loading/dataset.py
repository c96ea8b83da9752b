"""The dataset that goes with a sampler of records: it reads their files and transforms them."""

import copy
import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, MlindexError, unknown, warn
from mlindex.index.columns import Columns
from mlindex.index.records import PADDING, ROW, SOURCE, python_values
from mlindex.loading.fetching import POSITIONS_ADVICE, Content, Fetcher
from mlindex.loading.lookahead import Hint, Hinted
from mlindex.samplers.optional_torch import Dataset
from mlindex.storage import StorageOptions
from mlindex.stream.options import ReadOptions

OnError: TypeAlias = Literal["raise", "skip"]
Whole: TypeAlias = Any  # A batch that is transformed whole: a RecordBatch, or Columns.
BYTES = "__bytes__"

_DEFAULT_READ = ReadOptions()
_MOST_LOST_BATCHES = 100
_log = logging.getLogger("mlindex")


class _NoLengthError(MlindexError, TypeError):
    """Frameworks take a TypeError from `len()` to mean that a dataset has no length."""


class RecordDataset(Dataset[Any]):
    """Receives each record as its "index", in the loader's workers, and returns it transformed.

    Args:
        transform: Makes an item of a record. It gets a whole batch if the sampler's `record_format`
            is "arrow", "numpy" or "torch".
        fetch: The field that holds a record's path, URL or range path, or a list of them. The
            content becomes the record's `__bytes__`. Given a list of fields, that is a dict.
        storage_options: fsspec's options for the files, or `{protocol: options}`.
        on_error: What to do if a file or `transform` fails. "skip" logs the record and leaves it
            out. A batch that would be empty gets one good record, marked `__padding__`.
        spare: That good record. By default it is the last one that this worker loaded.
        read: Its settings for requests and for the cache apply to the files.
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
            # A DataLoader prefers `__getitems__`, and would never call the subclass's method.
            cls.__getitems__ = None  # type: ignore[assignment]

    def __getitem__(self, record: Any) -> Any:
        is_batch = isinstance(record, Hinted) or _is_whole(record)
        return self._batch(record) if is_batch else self._batch([record])[0]

    def __getitems__(self, records: Any) -> Any:
        """A batch's items, in order. Its files are read concurrently."""
        return self._batch(records)

    def __len__(self) -> int:
        raise _NoLengthError(
            "A RecordDataset has no length, because its records come from a sampler: use "
            "Loader(sampler, dataset) or DataLoader(dataset, batch_sampler=sampler). If a "
            "framework asked, it is replacing that sampler. In Lightning, pass "
            "use_distributed_sampler=False. In a Transformers Trainer, return your own loader "
            "from get_train_dataloader."
        )

    def __bool__(self) -> bool:
        return True

    def _batch(self, records: Any) -> Any:
        records, hint = records if isinstance(records, Hinted) else (records, None)
        skipped: list[str] | None = [] if self._skips else None
        if self._skips and isinstance(records, Columns):
            records = records.with_padding_column()  # So that a stand-in has the same keys.
        items, good = self._load(records, skipped, hint)
        if skipped is None or not _count(records):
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
        return self._load(_padding(spare, records), None, None)[0]

    def _load(self, records: Any, skipped: list[str] | None, hint: Hint | None) -> tuple[Any, Any]:
        """The items, and a record that loaded. Failures go to `skipped`, or else are raised."""
        if _is_whole(records):
            return self._load_whole(records, skipped, hint)
        items, good = [], None
        if self.transform is None and not self._fetcher.fields and _are_positions(records):
            warn(f"These items are only positions. {POSITIONS_ADVICE}")
        with self._reading(records, skipped, hint) as contents:
            for record, content in zip(records, contents, strict=True):
                try:
                    given = {**record, BYTES: content()} if content else record
                    if (
                        given is record and self._skips
                    ):  # It may become the spare, so keep it as is.
                        given = copy.copy(record)
                    items.append(given if self.transform is None else self.transform(given))
                    good = record
                except Exception as error:
                    if isinstance(record, numbers.Integral):
                        error.add_note(POSITIONS_ADVICE)
                    if not self._skipped(error, self._named(record), skipped):
                        raise
        return items, good

    def _load_whole(
        self, batch: Whole, skipped: list[str] | None, hint: Hint | None
    ) -> tuple[Any, Any]:
        contents = None
        if self._fetcher.fields:
            records, kept = _rows(batch, [*self._fetcher.fields, SOURCE, ROW]), {}
            with self._reading(records, skipped, hint) as pending:
                for number, content in enumerate(pending):
                    try:
                        kept[number] = content() if content else None
                    except Exception as error:
                        if not self._skipped(error, self._named(records[number]), skipped):
                            raise
            if records and not kept:
                return None, None
            batch = batch if len(kept) == len(records) else batch.take(list(kept))
            contents = list(kept.values())
        count = _count(batch)
        # The stand-in is taken now, as `transform` may change the batch.
        first = _first(batch) if count and self._skips else None
        untouched = batch.copy() if isinstance(batch, Columns) else batch
        given = batch if contents is None else self._with_contents(batch, contents)
        try:
            item = given if self.transform is None else self.transform(given)
        except Exception as error:
            name = "an empty batch"
            if count:
                record = _rows(_first(untouched) if first is None else first, None)[0]
                name = f"the batch that begins with {self._named(record)}"
            if not self._skipped(error, name, skipped):
                raise
            self._skipped_records += count - 1
            return None, None
        # As Columns, it leaves a worker in a few large pieces.
        return Columns(item) if isinstance(batch, Columns) and type(item) is dict else item, first

    def _with_contents(self, batch: Whole, contents: list[Any]) -> Whole:
        if isinstance(batch, Columns):
            return Columns({**batch, BYTES: contents})
        column = pa.array(contents, self._fetcher.arrow_type(batch.schema))
        return batch.append_column(BYTES, column)

    def _reading(
        self, records: Sequence[Any], skipped: list[str] | None, hint: Hint | None
    ) -> AbstractContextManager[Sequence[Content | None]]:
        can_stand_in = self._spare is not None or self._last_good is not None
        return self._fetcher.reading(
            records, skipping=skipped is not None, vital=not can_stand_in, hint=hint
        )

    def _skipped(self, error: Exception, name: str, skipped: list[str] | None) -> bool:
        """Whether `error` is skipped, and so logged. Otherwise it is made to name the record."""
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


_OWN_METHODS = {name: vars(RecordDataset)[name] for name in ("__getitem__", "__getitems__")}


def paths_finder(dataset: object) -> Callable[[Any], list[Any]] | None:
    """What gives a batch's paths, if `dataset` fetches files and takes batches that are `Hinted`.

    A method that a subclass or a wrapper has replaced expects plain records.
    """
    if not isinstance(dataset, RecordDataset) or any(
        getattr(getattr(dataset, name), "__func__", None) is not _OWN_METHODS[name]
        for name in _OWN_METHODS
    ):
        return None
    return partial(_paths, dataset._fetcher) if dataset._fetcher.fields else None


def _paths(fetcher: Fetcher, batch: Any) -> list[Any]:
    return fetcher.paths(_rows(batch, fetcher.fields) if _is_whole(batch) else batch)


def _is_whole(value: object) -> bool:
    return isinstance(value, pa.RecordBatch | Columns)


def _are_positions(records: Any) -> bool:
    return len(records) > 0 and isinstance(records[0], numbers.Integral)


def _count(batch: Any) -> int:
    return batch.rows if isinstance(batch, Columns) else len(batch)


def _first(batch: Whole) -> Whole:
    return batch.take([0]) if isinstance(batch, Columns) else batch[:1]


def _rows(batch: Whole, wanted: Sequence[str] | None) -> list[dict[str, Any]]:
    """The batch as records. Only the `wanted` fields have their values, unless that is None."""
    names = list(batch) if isinstance(batch, Columns) else batch.schema.names
    records = [dict.fromkeys(names) for _ in range(_count(batch))]
    for name in names if wanted is None else set(wanted).intersection(names):
        column = batch[name]
        if not isinstance(column, list):
            column = python_values(column) if isinstance(column, pa.Array) else column.tolist()
        for record, value in zip(records, column, strict=True):
            record[name] = value
    return records


def _padding(spare: Any, lost: Any) -> Any:
    """A batch of `spare` alone, in the format of the `lost` one, marked as a repeat."""
    if isinstance(lost, Columns):
        return (spare if isinstance(spare, Columns) else _like(lost, spare)).marked_as_padding()
    if not _is_whole(lost):
        return [{**spare, PADDING: True} if isinstance(spare, Mapping) else spare]
    batch = spare if _is_whole(spare) else pa.RecordBatch.from_pylist([spare])
    if PADDING in batch.schema.names:
        return batch.set_column(batch.schema.names.index(PADDING), PADDING, pa.array([True]))
    return batch.append_column(PADDING, pa.array([True]))


def _like(batch: Columns, record: Mapping[str, Any]) -> Columns:
    """A record in the keys and types of `batch`, whose first row gives what the record lacks."""

    def converted(values: Any, model: Any) -> Any:
        if values is None:
            return None
        if isinstance(model, np.ndarray):
            return np.array(values, model.dtype)
        return model.new_tensor(values) if hasattr(model, "new_tensor") else values

    one = batch.take([0])
    for name in one.keys() & record.keys():
        column, value = one[name], record[name]
        is_list = isinstance(column, list)
        one[name] = [converted(value, column[0])] if is_list else converted([value], column)
    return one
