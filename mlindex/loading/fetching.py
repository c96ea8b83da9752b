"""Concurrent reading of the files, and parts of files, that a batch's records name."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from mlindex.errors import ArgumentError, unknown
from mlindex.loading.fetch_plan import Content, FetchPlan
from mlindex.loading.fetch_skipping import Skipping
from mlindex.loading.lookahead import Begun, Hint
from mlindex.storage import StorageOptions
from mlindex.storage.redact import redact
from mlindex.stream.options import ReadOptions

POSITIONS_ADVICE = (
    "A RecordDataset takes records, and a number is a position. Use a sampler of records, such as "
    "MultiLevelBatchSampler, or give a sampler of positions a dataset with rows, such as an Index."
)


class Fetcher:
    """It holds no thread or client between batches, so it can be forked and pickled."""

    def __init__(
        self, fetch: str | Sequence[str] | None, options: StorageOptions | None, read: ReadOptions
    ) -> None:
        fields = [] if fetch is None else [fetch] if isinstance(fetch, str) else fetch
        names = isinstance(fields, Sequence) and all(isinstance(name, str) for name in fields)
        if not names or (fetch is not None and not fetch):
            raise ArgumentError(f"fetch must be a field's name or a list of them, not {fetch!r}.")
        if not isinstance(options, Mapping | None):
            kind = type(options).__name__
            raise ArgumentError(f"storage_options must be a dict, not of type {kind}.")
        if options and not fields:
            raise ArgumentError("storage_options are for the files that fetch names. Pass fetch.")
        if not isinstance(read, ReadOptions):
            raise ArgumentError(f"read must be a ReadOptions, not {read!r}.")
        self.fields, self._by_field = list(dict.fromkeys(fields)), not isinstance(fetch, str)
        self._options, self._reader = dict(options or {}), read.file_reader(options)
        self._skipping = Skipping(self._reader, read)

    @contextlib.contextmanager
    def reading(
        self,
        records: Sequence[Any],
        *,
        skipping: bool = False,
        vital: bool = False,
        hint: Hint | None = None,
    ) -> Iterator[Sequence[Content | None]]:
        """Begin to read all files. Each record gets its content, or None if nothing is fetched.

        If `skipping`, a file that keeps failing is given up early, unless the batch is `vital` and
        would be left empty. With a `hint`, the next batch's files are read while the block runs.
        """
        if not self.fields:
            yield [None] * len(records)
            return
        paths = self.paths(records)
        begun = (hint.lookahead.take(paths) if hint else None) or self._begin(paths, skipping)
        plan, results, stack, is_slow = begun
        with stack:
            if skipping:
                self._skipping.settle(plan.reads, results, stack, vital=vital)
            if hint and hint.upcoming and is_slow:
                for result in results:  # So that no more than `concurrency` are in flight.
                    with contextlib.suppress(Exception):  # It is raised again for its record.
                        result.result()
                hint.lookahead.hold(self._begin(hint.upcoming, skipping))
            yield plan.contents([result.result for result in results])

    def arrow_type(self, schema: pa.Schema) -> pa.DataType | None:
        """The type of the contents, so that it does not depend on which paths are null."""
        types = {name: _bytes_type(schema.field(name).type) for name in self.fields}
        if any(kind is None for kind in types.values()):
            return None
        return pa.struct(types) if self._by_field else types[self.fields[0]]

    def redact(self, text: str) -> str:
        return redact(text, self._options)

    def paths(self, records: Sequence[Any]) -> list[Any]:
        """What each record has in the fields to fetch."""
        if not self._by_field:
            name = self.fields[0]
            paths = [record[name] for record in records if type(record) is dict and name in record]
            if len(paths) == len(records):
                return paths
        return list(map(self._paths_of, records))

    def _begin(self, paths: list[Any], skipping: bool) -> Begun:
        plan, stack = FetchPlan(paths), contextlib.ExitStack()
        policy = self._skipping.brief if skipping else None
        results = stack.enter_context(self._reader.reading(plan.reads, policy))
        return Begun(plan, results, stack, is_slow=not all(result.done() for result in results))

    def _paths_of(self, record: Any) -> Any:
        if isinstance(record, numbers.Integral):
            raise ArgumentError(f"fetch needs records that are dicts. {POSITIONS_ADVICE}")
        if not isinstance(record, Mapping):
            raise ArgumentError(
                f"fetch needs records that are dicts, and this one is a {type(record).__name__}. "
                "Give the loader a sampler of records as batch_sampler, with record_format='dict'."
            )
        for name in self.fields:
            if name not in record:
                raise unknown("field to fetch", name, record)
        paths = {name: record[name] for name in self.fields}
        return paths if self._by_field else paths[self.fields[0]]


def _bytes_type(paths: pa.DataType) -> pa.DataType | None:
    if pa.types.is_list(paths):
        items = _bytes_type(paths.value_type)
        return None if items is None else pa.large_list(items)
    return pa.large_binary() if pa.types.is_string(paths) or pa.types.is_null(paths) else None
