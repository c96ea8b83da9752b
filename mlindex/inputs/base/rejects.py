"""Bad rows: the first is raised, or all are kept in a file of JSON Lines."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mlindex.errors import ManifestError
from mlindex.storage import Location
from mlindex.wording import option

_PART_BYTES = 4 << 20


class Fault(NamedTuple):
    """A bad row. `reason` has no full stop, and a `fatal` fault cannot be skipped."""

    line: int | None
    reason: str
    text: str = ""
    fatal: bool = False
    file: str | None = None


@dataclass
class Faults:
    """One task's bad rows. They spill under `scratch`; without it only the first is kept.

    A task counts lines from its own start, so `file` and `lines_before` are set afterwards.
    """

    scratch: Location | None
    file: str = ""
    lines_before: int = 0
    count: int = 0
    blocking: Fault | None = None
    _parts: list[Location] = field(default_factory=list)
    _held: bytearray = field(default_factory=bytearray)

    def add(self, fault: Fault) -> None:
        self.count += 1
        if fault.fatal or self.scratch is None:
            self.blocking = self.blocking or fault
            return
        self._held += json.dumps(fault).encode() + b"\n"
        if len(self._held) > _PART_BYTES:
            self.flush()

    def reject(self, fault: Fault) -> None:
        """Add a fault whose place is known, and raise it now if it stops the build."""
        self.add(fault)
        self.check()

    def flush(self) -> None:
        if self._held and self.scratch is not None:
            self._parts.append(self.scratch / f"rejects-{uuid.uuid4().hex}")
            self._parts[-1].write(bytes(self._held))
            self._held.clear()

    def check(self) -> None:
        """Raise the fault that stops the build, if there is one."""
        if self.blocking:
            file, line = self._place(self.blocking)
            place = file if line is None else f"{file}, line {line}"
            skip = f" To leave out bad rows, pass {option('on_error', 'skip')}."
            advice = "" if self.blocking.fatal else skip
            raise ManifestError(f"{place}: {self.blocking.reason}.{advice}")

    def entries(self) -> Iterable[dict[str, object]]:
        for part in self._parts:
            for entry in part.read().splitlines():
                fault = Fault(*json.loads(entry))
                file, line = self._place(fault)
                yield {"file": file, "line": line, "reason": fault.reason, "text": fault.text}

    def _place(self, fault: Fault) -> tuple[str, int | None]:
        line = None if fault.line is None else self.lines_before + fault.line
        return fault.file or self.file, line


def write_rejects(all_faults: Iterable[Faults], rejects: Location) -> None:
    """Gather the tasks' bad rows, without holding them all."""
    with rejects.writer(overwrite=True) as file:
        for faults in all_faults:
            for entry in faults.entries():
                line = json.dumps(entry, ensure_ascii=False) + "\n"
                file.write(line.encode("utf-8", "backslashreplace"))
