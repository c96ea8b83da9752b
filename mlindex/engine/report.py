"""What a build tells its user, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlindex.errors import warn
from mlindex.wording import printable


class Report:
    """Progress bars and a closing summary. When it is not `shown`, only warnings are left."""

    def __init__(self, *, shown: bool) -> None:
        self.shown = shown
        self._start = time.monotonic()
        self._warnings: list[str] = []
        self._idle: dict[str, str | None] = {}

    @contextmanager
    def bar(
        self, title: str, total: int, unit: str = " records"
    ) -> Iterator[Callable[[int], None]]:
        """A bar, and the function that advances it. A log file gets no bars."""
        if not (self.shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
            yield lambda _: None
            return
        from tqdm import tqdm

        title = printable(title)
        with tqdm(desc=title, total=total or None, unit=unit, unit_scale=True, leave=False) as bar:

            def advance(amount: int) -> None:
                bar.update(amount)

            yield advance

    def warn(self, message: str) -> None:
        """Keep a warning for the end, as it is moot if the build fails."""
        self._warnings.append(message)

    def effect(self, stage: str, *, changed: bool, otherwise: str) -> None:
        """Note what `stage` did to one source. It gets a warning if it changed none of them."""
        if changed:
            self._idle[stage] = None
        else:
            self._idle.setdefault(stage, otherwise)

    def close(self, lines: list[str], outcome: str) -> None:
        if self.shown:
            seconds = time.monotonic() - self._start
            for line in (*lines, f"{outcome} Took {seconds:,.1f} s."):
                print(printable(line).replace("\n", "\\n"), file=sys.stderr)
        for message in dict.fromkeys([*filter(None, self._idle.values()), *self._warnings]):
            warn(printable(message))
