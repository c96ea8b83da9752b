"""Records that a stage cannot take. They stop the build, or are left out and listed."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from mlindex.errors import ManifestError
from mlindex.index.records import ROW
from mlindex.inputs import Fault, Faults, write_rejects
from mlindex.stages.base import INPUT_ROW, Context
from mlindex.wording import counted, option


class BadRecord(NamedTuple):
    """`number` counts the new records from 1. `advice` is a sentence, or is empty."""

    number: int
    reason: str
    advice: str = ""

    @classmethod
    def at(
        cls, batch: pa.RecordBatch, place: int, first_row: int, reason: str, advice: str = ""
    ) -> "BadRecord":
        return cls(int(batch[ROW][place].as_py() & INPUT_ROW) - first_row + 1, reason, advice)

    def error(self) -> ManifestError:
        skip = f"To leave out bad rows, pass {option('on_error', 'skip')}."
        sentences = [f"Its record {self.number:,} {self.reason}.", self.advice, skip]
        return ManifestError(" ".join(filter(None, sentences)))


class BadRecords:
    """Those that one stage finds while it is `doing` something, such as packing."""

    def __init__(self, context: Context, doing: str) -> None:
        self._context, self._doing = context, doing
        self._faults = Faults(context.work.subfolder(), context.name)

    def add(self, records: Iterable[BadRecord]) -> None:
        for record in records:
            if not self._context.skips_bad_rows:
                raise record.error()
            self._faults.add(Fault(None, f"record {record.number} {record.reason}"))

    def report(self) -> None:
        if self._faults.count:
            file = self._context.work.rejects(f"{self._doing}-{self._context.name}")
            self._faults.flush()
            write_rejects([self._faults], file)
            count = counted(self._faults.count, "bad row")
            self._context.tell(f"rejected {count} in {self._doing}, listed in {file}")
