"""What the benchmark knows of a contender. All of it is pickled to the contender's own process."""

import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

OWN = "mlindex"  # The environment that the benchmark runs in. WebDataset and DuckDB are there too.
STRETCHES = 500  # A sample tells which of this many equal stretches of the data it is stored in.


class WrongSamplesError(Exception):
    """A contender delivered something other than what it was asked for."""


@dataclass(frozen=True)
class Stored:
    """One stored form of a workload.

    `write(source, folder)` gets the folder of `source`, or the workload's size if there is none.
    """

    workload: str
    name: str
    write: Callable[[Any, Any], None]
    source: "Stored | None" = None
    environment: str = OWN
    is_index: bool = False  # It is written again when the code that builds indexes changes.
    in_bucket: bool = False  # `write` gets two URLs, because the result holds its source's URLs.


@dataclass(frozen=True)
class Contender:
    label: str
    setup: str
    data: Stored
    open: Callable[..., Any]
    imports: tuple[str, ...] = ()
    repeated: bool = True  # False if it is far from mlindex, so that one round is enough.
    reads_in_waves: bool = False  # If so, a short timing would depend on where in a wave it fell.

    def load(self) -> None:
        """Import what reading needs, so that no clock or memory figure includes that."""
        for module in self.imports:
            importlib.import_module(module)


MLINDEX_IMPORTS = ("torch", "mlindex.samplers.records.samplers", "mlindex.loading.loader")


def for_ever(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def expect(holds: Any, fault: str) -> None:
    if not holds:
        raise WrongSamplesError(fault)
