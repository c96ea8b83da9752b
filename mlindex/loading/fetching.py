"""Concurrent reading of the files that a batch's records name."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import fsspec
import pyarrow as pa

from mlindex.errors import ArgumentError, unknown
from mlindex.storage import Location, Pool, StorageOptions
from mlindex.storage.redact import redact
from mlindex.stream.options import ReadOptions

Content: TypeAlias = Callable[[], Any]  # Waits for a record's files, and gives them or raises.

_MOST_ORIGINS = 4096  # A list of web addresses may have millions of hosts.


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
        self._options, self._read = dict(options or {}), read
        protocols = {*fsspec.available_protocols(), *fsspec.registry}
        self._by_protocol = all(
            key in protocols and isinstance(value, Mapping) for key, value in self._options.items()
        )
        # What has worked, by bucket or host. An outage is sat out, and a dead address is not.
        self._proven: dict[str, set[str]] = {}

    @contextlib.contextmanager
    def reading(self, records: Sequence[Any]) -> Iterator[Sequence[Content | None]]:
        """Begin to read all files. Each record gets its content, or None if nothing is fetched."""
        if not self.fields:
            yield [None] * len(records)
            return
        values = list(map(self._paths_of, records))
        closing = threading.Event()
        with Pool(self._read.concurrency) as pool:

            def start(path: Any) -> Future[bytes]:
                return pool.submit(self._content, path, closing)

            try:
                yield [partial(_mapped, Future.result, _mapped(start, value)) for value in values]
            finally:
                closing.set()  # Nobody wants what is still being retried.

    def arrow_type(self, schema: pa.Schema) -> pa.DataType | None:
        """The type of the contents, so that it does not depend on which paths are null."""
        types = {name: _bytes_type(schema.field(name).type) for name in self.fields}
        if any(kind is None for kind in types.values()):
            return None
        return pa.struct(types) if self._by_field else types[self.fields[0]]

    def redact(self, text: str) -> str:
        return redact(text, self._options)

    def _paths_of(self, record: Any) -> Any:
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

    def _content(self, path: Any, closing: threading.Event) -> bytes:
        options = self._options
        scheme, is_url, rest = path.partition("://") if isinstance(path, str) else ("", "", "")
        if self._by_protocol:
            options = options.get(scheme.lower(), {})
        location = Location.of(path, options, self._read.retry_policy)
        if len(self._proven) > _MOST_ORIGINS:
            self._proven = {}
        origin = f"{scheme}://{rest.partition('/')[0]}" if is_url else ""
        proven = self._proven.setdefault(origin, set())
        connection = replace(location.connection, proven=proven, closing=closing)
        return replace(location, connection=connection).read()


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to all that its lists and dicts hold, except None."""
    if isinstance(value, list | tuple):
        return [_mapped(function, item) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return None if value is None else function(value)


def _bytes_type(paths: pa.DataType) -> pa.DataType | None:
    if pa.types.is_list(paths):
        items = _bytes_type(paths.value_type)
        return None if items is None else pa.large_list(items)
    return pa.large_binary() if pa.types.is_string(paths) or pa.types.is_null(paths) else None
