"""The dataset that goes with a sampler of records: it reads their files and transforms them."""

import copy
import logging
import numbers
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, MlindexError, unknown
from mlindex.index.columns import Columns
from mlindex.index.records import PADDING, ROW, SOURCE, python_values
from mlindex.loading.fetching import POSITIONS_ADVICE, Content, FetchAs, Fetcher, Remap
from mlindex.loading.lookahead import Foresight, Hint, Hinted
from mlindex.loading.padding import is_padding, marked_batch, marked_record, marks_in
from mlindex.samplers.optional_torch import Dataset
from mlindex.storage import StorageOptions
from mlindex.storage.location import SecondHostError
from mlindex.storage.web_records import WebRecord, mark_of, marked
from mlindex.stream.options import ReadOptions

OnError: TypeAlias = Literal["raise", "skip"]
Whole: TypeAlias = Any  # A batch that is transformed whole: a RecordBatch, or Columns.
BYTES = "__bytes__"

_DEFAULT_READ = ReadOptions()
# The share of failures is taken over at most and at least this many of the latest records. With
# fewer, a few bad ones at the start would stop a job.
_MOST_RECENT, _FEWEST_RECENT = 1000, 100
_log = logging.getLogger("mlindex")


class _NoLengthError(MlindexError, TypeError):
    """Frameworks take a TypeError from `len()` to mean that a dataset has no length."""


@dataclass
class SkipCounts:
    """Of some `records`, those that were `skipped`, and the batches that were lost whole."""

    records: int = 0
    skipped: int = 0
    stand_ins: int = 0
    latest: str = ""  # The last record that was skipped, and why.


class Failures:
    """What one copy of a dataset has skipped. It raises if too many recent records fail."""

    def __init__(self, max_skipped: float) -> None:
        is_number = isinstance(max_skipped, numbers.Real) and not isinstance(max_skipped, bool)
        if not is_number or not 0 <= max_skipped <= 1:
            raise ArgumentError(f"max_skipped must be a share from 0 to 1, not {max_skipped!r}.")
        self._max_skipped = max_skipped
        self._recent = deque[bool](maxlen=_MOST_RECENT)
        self.skipped = 0
        self.counts = SkipCounts()  # Since the last `take_counts`.

    def skip(self, reason: str) -> None:
        self.skipped += 1
        self.counts.skipped += 1
        self.counts.latest = reason
        _log.warning("Skipped %s", reason)

    def take_counts(self) -> SkipCounts:
        counts, self.counts = self.counts, SkipCounts()
        return counts

    def judge(self, records: int, failed: int, latest: str) -> None:
        """Note a batch of `records`, of which `failed` were skipped."""
        # Spread evenly, as a batch may be longer than what is remembered.
        self._recent.extend(n * failed % records < failed for n in range(records))
        if not failed:
            return
        count, recent = sum(self._recent), len(self._recent)
        if count > self._max_skipped * max(recent, _FEWEST_RECENT):
            self._recent.clear()
            raise MlindexError(
                f"{count:,} of the last {recent:,} records failed, which is more than max_skipped="
                f"{self._max_skipped}. Mend the cause, or pass a larger max_skipped to "
                f"RecordDataset. The last was {latest}"
            )


class RecordDataset(Dataset[Any]):
    """Receives each record as its "index", in the loader's workers, and returns it transformed.

    Args:
        transform: Makes an item of a record. It gets a whole batch if the sampler's `record_format`
            is "arrow", "numpy" or "torch".
        fetch: The field that holds a record's path, URL or range path, or a list of them. The
            content becomes the record's `__bytes__`. Given a list of fields, that is a dict.
        fetch_as: "file" gives a seekable file in place of bytes, which reads only what is used.
        remap: Beginnings of paths, and what to put in their place, as for media that was copied.
        storage_options: fsspec's options for the files, perhaps under protocols or the beginnings
            of URLs.
        on_error: What to do if a file or `transform` fails. "skip" logs the record and leaves it
            out. A batch that would be empty gets one good record, marked `__padding__`.
        max_skipped: The share of the recent records that may be skipped. More is an error.
        spare: That good record. By default it is the last one that this worker loaded.
        read: Its settings for requests, memory and the cache apply to the files.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any] | None = None,
        *,
        fetch: str | Sequence[str] | None = None,
        fetch_as: FetchAs = "bytes",
        remap: Remap | None = None,
        storage_options: StorageOptions | None = None,
        on_error: OnError = "raise",
        max_skipped: float = 0.25,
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
        self._fetcher = Fetcher(fetch, storage_options, read, remap, fetch_as)
        self._spare, self._last_good = spare, None
        self.failures = Failures(max_skipped)

    @property
    def skipped(self) -> int:
        """How many records this copy has skipped. Each of a loader's workers has its own copy."""
        return self.failures.skipped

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
        if not self._skips:
            return self._load(records, hint, skips=False)[0]
        if isinstance(records, Columns):
            records = records.with_padding_column()  # So that a stand-in has the same keys.
        count, before, counts = _count(records), self.skipped, self.failures.counts
        items, good = self._load(records, hint, skips=True)
        counts.records += count
        self.failures.judge(count, self.skipped - before, counts.latest)
        if good is not None:
            self._last_good = good
        if good is not None or not count:
            return items
        spare = self._last_good if self._spare is None else self._spare
        if spare is None:
            raise MlindexError(
                "Every record of a batch failed, and this worker has loaded none that could stand "
                "in. If that is bad luck, pass a good record as spare. The last was "
                f"{counts.latest}"
            )
        counts.stand_ins += 1
        # It is read again, so that an outage stops the run rather than train it on one record.
        return self._load(_padding(spare, records), None, skips=False)[0]

    def _load(self, records: Any, hint: Hint | None, *, skips: bool) -> tuple[Any, Any]:
        """The items, and a record that loaded. If it `skips`, failures are not raised."""
        if _is_whole(records):
            return self._load_whole(records, hint, skips=skips)
        if self.transform is None and not self._fetcher.fields and _are_positions(records):
            raise ArgumentError(f"These items would be only positions. {POSITIONS_ADVICE}")
        items, good = [], None
        with self._reading(records, hint, skips=skips) as contents:
            for record, content in zip(records, contents, strict=True):
                try:
                    given = {**record, BYTES: content()} if content else record
                    if isinstance(given, WebRecord):
                        given = dict(given)
                    if given is record and self._skips:
                        given = copy.copy(record)  # It may become the spare, so keep it as it is.
                    items.append(self._item(given))
                    good = record
                except Exception as error:
                    if isinstance(record, numbers.Integral):
                        error.add_note(POSITIONS_ADVICE)
                    self._skip(error, self._named(record), skips=skips)
        return items, good

    def _item(self, record: Any) -> Any:
        if self.transform is None:
            return record
        if is_padding(record):
            return marked_record(self.transform(record))
        return self.transform(record)

    def _load_whole(self, batch: Whole, hint: Hint | None, *, skips: bool) -> tuple[Any, Any]:
        if self._fetcher.fields:
            count, batch = _count(batch), self._fetched(batch, hint, skips=skips)
            if count and not _count(batch):
                return None, None
        try:
            item = self._whole_item(batch)
        except Exception as error:
            if not skips:
                _naming(error, self._batch_named(batch))
                raise
            rows = [row for row in range(_count(batch)) if self._passes_alone(batch.take([row]))]
            if not rows:
                return None, None
            batch = batch.take(rows)
            try:
                item = self._whole_item(batch)
            except Exception as again:
                again.add_note("Each of its records can be transformed alone, so none is skipped.")
                raise _naming(again, self._batch_named(batch)) from None
        return item, _first(batch) if skips and _count(batch) else None

    def _fetched(self, batch: Whole, hint: Hint | None, *, skips: bool) -> Whole:
        """The rows of `batch` whose files can be read, with their contents."""
        records, kept = _rows(batch, [*self._fetcher.fields, SOURCE, ROW]), {}
        with self._reading(records, hint, skips=skips) as contents:
            for row, content in enumerate(contents):
                try:
                    kept[row] = content() if content else None
                except Exception as error:
                    self._skip(error, self._named(records[row]), skips=skips)
        if len(kept) < len(records):
            batch = batch.take(np.array(list(kept), np.int64))
        return self._with_contents(batch, list(kept.values()))

    def _whole_item(self, batch: Whole) -> Any:
        if self.transform is None:
            return batch
        if isinstance(batch, Columns):
            # A transform may write to the arrays, and skipping needs them again as they came.
            item = self.transform(copy.deepcopy(batch) if self._skips else batch.copy())
            # As Columns, it leaves a worker in a few large pieces.
            item = Columns(item) if type(item) is dict else item
        else:
            item = self.transform(batch)
        marks = marks_in(batch)
        return marked_batch(item, marks) if marks else item

    def _passes_alone(self, one: Whole) -> bool:
        try:
            self._whole_item(one)
        except Exception as error:
            self._skip(error, self._first_named(one), skips=True)
            return False
        return True

    def _batch_named(self, batch: Whole) -> str:
        if not _count(batch):
            return "an empty batch"
        return f"the batch that begins with {self._first_named(batch)}"

    def _first_named(self, batch: Whole) -> str:
        return self._named(_rows(_first(batch), None)[0])

    def _with_contents(self, batch: Whole, contents: list[Any]) -> Whole:
        if isinstance(batch, Columns):
            return Columns({**batch, BYTES: contents})
        column = pa.array(contents, self._fetcher.arrow_type(batch.schema))
        return batch.append_column(BYTES, column)

    def _reading(
        self, records: Sequence[Any], hint: Hint | None, *, skips: bool
    ) -> AbstractContextManager[Sequence[Content | None]]:
        can_stand_in = self._spare is not None or self._last_good is not None
        return self._fetcher.reading(records, skipping=skips, vital=not can_stand_in, hint=hint)

    def _skip(self, error: Exception, name: str, *, skips: bool) -> None:
        """Log `error` as that of the record `name`, or raise it if it may not be skipped."""
        if not skips or isinstance(error, MissingExtraError | SecondHostError):
            raise _naming(error, name)
        self.failures.skip(f"{name}: {self._fetcher.redact(f'{type(error).__name__}: {error}')}")

    def _named(self, record: Any) -> str:
        if isinstance(record, Mapping):
            if SOURCE in record and ROW in record:
                return f"row {record[ROW]} of source {record[SOURCE]!r}"
            record = {name: record[name] for name in self._fetcher.fields} or record
        return f"the record {self._fetcher.redact(repr(record)):.300}"


_OWN_METHODS = {name: vars(RecordDataset)[name] for name in ("__getitem__", "__getitems__")}


def foresight_of(dataset: object) -> Foresight | None:
    """What `dataset` will read, if it fetches files and takes batches that are `Hinted`.

    A method that a subclass or a wrapper has replaced expects plain records.
    """
    if not isinstance(dataset, RecordDataset) or any(
        getattr(getattr(dataset, name), "__func__", None) is not _OWN_METHODS[name]
        for name in _OWN_METHODS
    ):
        return None
    fetcher = dataset._fetcher
    if not fetcher.fields:
        return None
    return Foresight(partial(_paths, fetcher), fetcher.remote_ranges, fetcher.memory_bytes)


def _naming(error: Exception, name: str) -> Exception:
    if isinstance(error, MlindexError):
        error.args = (f"Could not load {name}: {error}",)
    else:
        error.add_note(f"While loading {name}.")
    return error


def _paths(fetcher: Fetcher, batch: Any) -> list[Any]:
    return fetcher.paths(_rows(batch, fetcher.fields) if _is_whole(batch) else batch)


def _is_whole(value: object) -> bool:
    return isinstance(value, pa.RecordBatch | Columns)


def _are_positions(records: Any) -> bool:
    return len(records) > 0 and isinstance(records[0], numbers.Integral)


def _count(batch: Any) -> int:
    return batch.rows if isinstance(batch, Columns) else len(batch)


def _first(batch: Whole) -> Whole:
    """A batch of the first record, without its contents."""
    if isinstance(batch, Columns):
        return Columns({name: batch[name] for name in batch if name != BYTES}).take([0])
    return batch.select([name for name in batch.schema.names if name != BYTES])[:1]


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
    prefixes = mark_of(batch)
    return records if prefixes is None else marked(records, prefixes)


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
