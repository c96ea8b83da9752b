"""The dataset that goes with a sampler of records: it reads their files and transforms them."""

import copy
import logging
import math
import numbers
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias, get_args

import pyarrow as pa

from mlindex.errors import ArgumentError, MissingExtraError, MlindexError, unknown
from mlindex.index.columns import Columns
from mlindex.index.records import ROW, SOURCE
from mlindex.loading.batches import (
    Whole,
    count_of,
    is_padding,
    is_whole,
    marked_batch,
    marked_record,
    marks_in,
    records_of,
    rows_at,
    stand_in,
)
from mlindex.loading.fetching import POSITIONS_ADVICE, Content, FetchAs, Fetcher, Hinted, Remap
from mlindex.samplers.optional_torch import Dataset
from mlindex.storage import StorageOptions
from mlindex.storage.location import SecondHostError
from mlindex.storage.web_records import WebRecord
from mlindex.stream.options import ReadOptions

OnError: TypeAlias = Literal["raise", "skip"]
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

    def add(self, later: "SkipCounts") -> None:
        self.records += later.records
        self.skipped += later.skipped
        self.latest = later.latest or self.latest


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

    def judge(self, batch: SkipCounts) -> None:
        """Note one more batch."""
        records, failed = batch.records, batch.skipped
        # Spread evenly, as a batch may be longer than what is remembered.
        self._recent.extend(n * failed % records < failed for n in range(records))
        if not failed:
            return
        count, recent = sum(self._recent), len(self._recent)
        if count > self._max_skipped * max(recent, _FEWEST_RECENT):
            self._stop(SkipCounts(recent, count, latest=batch.latest))

    def judge_epoch(self, epoch: SkipCounts, *, is_all: bool) -> None:
        """For epochs that are too short for `judge`. It `is_all` if no other rank has a part."""
        allowed = self._max_skipped * epoch.records
        if not (is_all and epoch.skipped == epoch.records):
            # Among a few records, chance alone may add up to three standard deviations.
            allowed += 3 * math.sqrt(allowed * (1 - self._max_skipped))
        if epoch.skipped > allowed:
            self._stop(epoch)

    def _stop(self, counts: SkipCounts) -> NoReturn:
        self._recent.clear()
        raise MlindexError(
            f"{counts.skipped:,} of the last {counts.records:,} records failed, which is more than "
            f"max_skipped={self._max_skipped}. Mend the cause, or pass a larger max_skipped to "
            f"RecordDataset. The last was {counts.latest}"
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
        is_batch = isinstance(record, Hinted) or is_whole(record)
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
        hint = records if isinstance(records, Hinted) else None
        records = hint.records if hint else records
        if not self._skips:
            return self._load(records, hint, skips=False)[0]
        if isinstance(records, Columns):
            records = records.with_padding_column()  # So that a stand-in has the same keys.
        count, before, counts = count_of(records), self.skipped, self.failures.counts
        items, good = self._load(records, hint, skips=True)
        counts.records += count
        self.failures.judge(SkipCounts(count, self.skipped - before, latest=counts.latest))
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
        return self._load(stand_in(spare, records), None, skips=False)[0]

    def _load(self, batch: Any, hint: Hinted | None, *, skips: bool) -> tuple[Any, Any]:
        """The items, and a record that loaded. If it `skips`, failures are not raised."""
        fields = self._fetcher.fields

        def each(work: Callable[[Any, Any], Any], records: Sequence[Any]) -> dict[int, Any]:
            vital = self._spare is None and self._last_good is None
            with self._fetcher.reading(records, hint, skipping=skips, vital=vital) as contents:
                return self._tried(work, records, contents, skips=skips)

        if not is_whole(batch):
            is_bare = self.transform is None and not fields
            if is_bare and len(batch) and isinstance(batch[0], numbers.Integral):
                raise ArgumentError(f"These items would be only positions. {POSITIONS_ADVICE}")
            items = each(self._item, batch)
            return list(items.values()), batch[next(reversed(items))] if items else None
        if fields:
            read = each(lambda _, content: content(), records_of(batch, [*fields, SOURCE, ROW]))
            if len(read) < count_of(batch):
                if not read:
                    return None, None
                batch = rows_at(batch, list(read))
            batch = self._with_contents(batch, list(read.values()))
        return self._transform_whole(batch, skips=skips)

    def _tried(
        self,
        work: Callable[[Any, Any], Any],
        records: Sequence[Any],
        arguments: Sequence[Any],
        *,
        skips: bool,
    ) -> dict[int, Any]:
        """By row, what `work` makes of each record and its argument, unless that is skipped."""
        made = {}
        for row, record in enumerate(records):
            try:
                made[row] = work(record, arguments[row])
            except Exception as error:
                if isinstance(record, numbers.Integral):
                    error.add_note(POSITIONS_ADVICE)
                if not skips or isinstance(error, MissingExtraError | SecondHostError):
                    _naming(error, self._named(record))
                    raise
                reason = self._fetcher.redact(f"{type(error).__name__}: {error}")
                self.failures.skip(f"{self._named(record)}: {reason}")
        return made

    def _item(self, record: Any, content: Content | None) -> Any:
        if content:
            record = {**record, BYTES: content()}
        elif isinstance(record, WebRecord):
            record = dict(record)
        elif self._skips:
            record = copy.copy(record)  # It may become the spare, so keep it as it is.
        if self.transform is None:
            return record
        if is_padding(record):
            return marked_record(self.transform(record))
        return self.transform(record)

    def _with_contents(self, batch: Whole, contents: list[Any]) -> Whole:
        if isinstance(batch, Columns):
            return Columns({**batch, BYTES: contents})
        column = pa.array(contents, self._fetcher.arrow_type(batch.schema))
        return batch.append_column(BYTES, column)

    def _transform_whole(self, batch: Whole, *, skips: bool) -> tuple[Any, Any]:
        """`_load`, once any contents are there. If the batch fails, each row is tried alone."""
        try:
            item = self._whole_item(batch)
        except Exception as error:
            if not skips:
                _naming(error, self._batch_named(batch))
                raise
            alone = [rows_at(batch, [row]) for row in range(count_of(batch))]
            rows = self._tried(lambda one, _: self._whole_item(one), alone, alone, skips=True)
            if not rows:
                return None, None
            batch = rows_at(batch, list(rows))
            try:
                item = self._whole_item(batch)
            except Exception as again:
                again.add_note("Each of its records can be transformed alone, so none is skipped.")
                raise _naming(again, self._batch_named(batch)) from None
        return item, _first(batch) if skips and count_of(batch) else None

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

    def _batch_named(self, batch: Whole) -> str:
        if not count_of(batch):
            return "an empty batch"
        return f"the batch that begins with {self._named(batch)}"

    def _named(self, record: Any) -> str:
        """A whole batch stands for its first record."""
        if is_whole(record):
            (record,) = records_of(_first(record))
        if isinstance(record, Mapping):
            if SOURCE in record and ROW in record:
                return f"row {record[ROW]} of source {record[SOURCE]!r}"
            record = {name: record[name] for name in self._fetcher.fields} or record
        return f"the record {self._fetcher.redact(repr(record)):.300}"


_OWN_METHODS = {name: vars(RecordDataset)[name] for name in ("__getitem__", "__getitems__")}


def fetcher_of(dataset: object) -> Fetcher | None:
    """What reads for `dataset`, if it fetches files and takes batches that are `Hinted`.

    A method that a subclass or a wrapper has replaced expects plain records.
    """
    if not isinstance(dataset, RecordDataset) or any(
        getattr(getattr(dataset, name), "__func__", None) is not own
        for name, own in _OWN_METHODS.items()
    ):
        return None
    return dataset._fetcher if dataset._fetcher.fields else None


def _naming(error: Exception, name: str) -> Exception:
    if isinstance(error, MlindexError):
        error.args = (f"Could not load {name}: {error}",)
    else:
        error.add_note(f"While loading {name}.")
    return error


def _first(batch: Whole) -> Whole:
    """A batch of the first record, without its contents."""
    if isinstance(batch, Columns):
        return Columns({name: batch[name] for name in batch if name != BYTES}).take([0])
    return batch.select([name for name in batch.schema.names if name != BYTES])[:1]
