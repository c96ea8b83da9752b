"""How long `on_error="skip"` waits for a file.

One dead address must not hold up a batch, and an outage must not cost batch after batch. To tell
them apart, a file that was read from the same bucket or host before is asked for again. If that
one answers, the fault is the file's own.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from mlindex.errors import CorruptIndexError, NotFoundError, StorageError
from mlindex.storage import FileReader, Read, RetryPolicy
from mlindex.storage.reader import Result
from mlindex.stream.options import ReadOptions

_DEADLINE = 2.0
_SILENCE = 3.0
_MOST_ORIGINS = 4096  # A list of web addresses may have millions of hosts.


class Skipping:
    def __init__(self, reader: FileReader, read: ReadOptions) -> None:
        self._reader, self._patient, usual = reader, read.retry_policy, RetryPolicy()
        self.brief = self._patient
        # Settings that the user has changed are kept.
        if read.retries <= usual.retries and read.deadline == usual.deadline:
            silence = _SILENCE if read.timeout == usual.timeout else None
            self.brief = replace(self._patient, deadline=_DEADLINE, silence=silence)
        self._once = replace(self.brief, retries=0)
        self._good: dict[str, str] = {}  # A path that was read, by its bucket or host.

    def settle(
        self,
        reads: Sequence[Read | str],
        results: list[Result],
        stack: contextlib.ExitStack,
        *,
        vital: bool,
    ) -> None:
        """Of `results` that were begun with `brief`, replace those that deserve another try.

        The new reads end with `stack`. A `vital` batch is not given up early if all of it fails.
        """
        failed = self._failures(reads, results) if self.brief != self._patient else {}
        all_failed = sum(map(len, failed.values())) == len(reads)
        again: dict[RetryPolicy, list[int]] = {self._patient: [], self._once: []}
        for origin, numbers in failed.items():
            # It is forgotten, so that a host that has gone for good is waited for only once.
            good = self._good.pop(origin, None)
            if good is None:
                again[self._patient] += numbers if vital and all_failed else []
            elif _is_minor_site(origin, len(numbers) / len(reads)) or self._answers(good):
                self._good[origin] = good
                again[self._once] += numbers
            else:
                again[self._patient] += numbers
        for policy, numbers in again.items():
            some = self._reader.reading([reads[number] for number in numbers], policy)
            for number, result in zip(numbers, stack.enter_context(some), strict=True):
                results[number] = result
        if failed:
            self._failures(reads, results)

    def _failures(
        self, reads: Sequence[Read | str], results: Sequence[Result]
    ) -> dict[str, list[int]]:
        """Wait for the remote reads and note the good ones. Return those whose fault may pass."""
        failed = dict[str, list[int]]()
        if len(self._good) > _MOST_ORIGINS:
            self._good.clear()
        for number, (read, result) in enumerate(zip(reads, results, strict=True)):
            path = read.path if isinstance(read, Read) else read
            if not isinstance(path, str) or "://" not in path:
                continue
            origin = "/".join(path.split("/", 3)[:3])
            try:
                result.result()
            except Exception as error:  # It is raised again for its record.
                if _may_pass(error):
                    failed.setdefault(origin, []).append(number)
            else:
                self._good[origin] = path
        return failed

    def _answers(self, path: str) -> bool:
        try:
            self._reader.locate(path).reconnected(self._once).read(1)
        except StorageError as error:
            return not _may_pass(error)
        return True


def _is_minor_site(origin: str, share: float) -> bool:
    """In a list of web addresses some host is always going down, and none is worth a wait."""
    return origin.startswith("http") and share < 1 / 4


def _may_pass(error: Exception) -> bool:
    lasting = isinstance(error, NotFoundError | CorruptIndexError)
    return isinstance(error, StorageError) and not lasting
