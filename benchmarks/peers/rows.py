"""The benchmark's rows: who takes part in each, and how one round of one contender is measured."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import bucket
import builds
import measure
import packs
import pictures
import records
from contender import Contender
from delay import delaying
from measure import Figures
from workspace import Workspace, files_in, stored_bytes, warm

LIMIT_SECONDS = 180  # Beyond a measurement's own time. A contender that takes longer has failed.


def sizes(scale: float) -> dict[str, int]:
    """Pictures come in whole batches for each worker, in each half of an epoch.

    There are over 16,384 of them, and of the records, since a small source is not shuffled.
    """
    step = 2 * pictures.WORKERS * pictures.BATCH * 3
    count = max(20_000, round(5_000_000 * scale))
    return {
        "records": count,
        "covered": min(count, 50_000),
        "pictures": step * max(1, round(20_736 * scale / step)),
        "packs": 1024 * max(1, round(64 * scale)),
    }


@dataclass(frozen=True)
class Run:
    work: Workspace
    sizes: dict[str, int]
    seconds: float
    is_first_round: bool = True

    def folder(self, contender: Contender) -> Path:
        """A contender's data, in the page cache, with the pictures that an index points to."""
        stored, size = contender.data, self.sizes[contender.data.workload]
        folder = self.work.data(stored, size)
        if stored.is_index and stored.workload == "pictures":
            warm(files_in(self.work.data(stored.source, size)))
        warm(files_in(folder))
        return folder

    @contextlib.contextmanager
    def serving(self, contender: Contender) -> Iterator[tuple[bucket.Bucket, str]]:
        """MinIO, and the URL of a contender's data in it."""
        stored = contender.data
        with bucket.serving(self.work, stored.workload, self.sizes[stored.workload]) as store:
            url = store.url(stored)
            store.warm(stored)
            yield store, url

    def call(
        self,
        function: Callable[..., Figures],
        contender: Contender,
        *arguments: Any,
        **options: Any,
    ) -> Figures:
        options["limit"] = LIMIT_SECONDS + 4 * self.seconds
        return self.work.call(contender.data, function, contender, *arguments, **options)

    def window(self, workload: Any, contender: Contender, url: str, **options: Any) -> Figures:
        """`workload` is the module `records` or `packs`."""
        seconds = self.seconds * (3 if contender.reads_in_waves else 1)
        arguments = (workload.BATCH, seconds, workload.count, workload.stretches)
        return self.call(measure.window, contender, url, *arguments, **options)


def pictures_from_s3(run: Run, contender: Contender) -> Figures:
    total = run.sizes["pictures"]
    with (
        run.serving(contender) as (store, url),
        delaying(store.port) as proxy,
        tempfile.TemporaryDirectory() as folder,
    ):
        if contender.data is pictures.TARS:
            url = " ".join(store.signed(url, proxy.url))
        env, checkpoint = bucket.client_settings(proxy.url), Path(folder, "checkpoint")
        serving = measure.children_cpu_seconds()
        figures = run.call(measure.epoch, contender, url, total, checkpoint, env=env)
        figures["server_ms"] = (measure.children_cpu_seconds() - serving) / total * 1000
        figures["requests"] = proxy.requests.value
        if not run.is_first_round:
            return figures
        return figures | run.call(measure.resume, contender, url, checkpoint, env=env)


def pictures_from_disk(run: Run, contender: Contender) -> Figures:
    return run.call(measure.epoch, contender, str(run.folder(contender)), run.sizes["pictures"])


def records_from_disk(run: Run, contender: Contender) -> Figures:
    folder = run.folder(contender)
    figures = run.window(records, contender, str(folder))
    return figures | {"stored_bytes": stored_bytes(folder) / run.sizes["records"]}


def records_over_http(run: Run, contender: Contender) -> Figures:
    with delaying(run.folder(contender)) as server:
        figures = run.window(records, contender, server.url)
        figures["requests"] = server.requests.value / figures["drawn"] * 1e6
        return figures | run.call(measure.wait, contender, server.url, records.BATCH, run.seconds)


def records_from_s3(run: Run, contender: Contender) -> Figures:
    with run.serving(contender) as (store, url), delaying(store.port) as proxy:
        figures = run.window(records, contender, url, env=bucket.client_settings(proxy.url))
        return figures | {"requests": proxy.requests.value / figures["drawn"] * 1e6}


def coverage(run: Run, contender: Contender) -> Figures:
    total = run.sizes["covered"]
    folder = run.work.data(contender.data, total)
    return run.call(measure.coverage, contender, str(folder), records.BATCH, total)


def tokens(run: Run, contender: Contender) -> Figures:
    folder = run.folder(contender)
    figures = run.window(packs, contender, str(folder))
    return figures | {"stored_bytes": stored_bytes(folder) / run.sizes["packs"] / packs.LENGTH}


def build(run: Run, contender: Contender, shuffled: bool = False) -> Figures:
    [file] = files_in(run.folder(contender))
    return run.call(builds.build, contender, file, run.sizes["records"], shuffled)


@dataclass(frozen=True)
class Row:
    contenders: dict[str, Contender]
    measure: Callable[[Run, Contender], Figures]

    def prepare(self, run: Run, contender: Contender) -> None:
        """Install and write all that `measure` needs."""
        run.work.python(contender.data.environment)
        if self.measure in (pictures_from_s3, records_from_s3):
            with run.serving(contender):
                return
        size = "covered" if self.measure is coverage else contender.data.workload
        run.work.data(contender.data, run.sizes[size])


ROWS = {
    "pictures-s3": Row(pictures.FROM_S3, pictures_from_s3),
    "pictures-disk": Row(pictures.FROM_DISK, pictures_from_disk),
    "records": Row(records.FROM_DISK, records_from_disk),
    "records-workers": Row(records.THROUGH_WORKERS, records_from_disk),
    "records-http": Row(records.OVER_HTTP, records_over_http),
    "records-s3": Row(records.FROM_S3, records_from_s3),
    "coverage": Row(records.COVERED, coverage),
    "tokens": Row(packs.FROM_DISK, tokens),
    **{
        f"build-{name}": Row(pair, partial(build, shuffled=True))
        for name, pair in builds.SHUFFLED.items()
    },
    **{f"copy-{name}": Row(pair, build) for name, pair in builds.IN_ORDER.items()},
}
