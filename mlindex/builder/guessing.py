"""Building on a guess about text, and starting again if the guess was wrong.

A skim of the inputs stands in for their survey, and is tested as the records are read. Until all
have been, nothing may happen that a second attempt could not undo: leaves wait in the scratch
folder, and only stages without side effects are run.
"""

import os
from collections.abc import Iterable

from mlindex.builder.tasks import Output
from mlindex.errors import ArgumentError, ManifestError
from mlindex.storage import Location

# These are cheap to repeat. The others run users' code, read other inputs or outweigh the parsing.
REPEATABLE_STAGES = frozenset(
    ("rename", "where", "holdout", "holdout_key", "split_field", "source_by", "bucket", "columns")
)
# Under a guess, any of these may be its fault: a condition may name a key that appears only later.
DOUBTS = (ArgumentError, ManifestError)


def confirmed(outputs: Iterable[Output], scratch: Location, index: Location) -> list[Output]:
    """Wait for all of `outputs`, and then move their leaves from `scratch` to `index`.

    Leaves cannot be written in place and deleted after a wrong guess: they are named by their
    content, so another version or another writer may have the same file.
    """
    finished: list[Output] = []
    try:
        finished.extend(outputs)
    except DOUBTS:
        finished.clear()
        raise
    finally:  # An interrupted build keeps its leaves for the next, like any other.
        for path in {node.path for output in finished for node in output.nodes()}:
            _move(scratch / path, index / path)
    return finished


def _move(source: Location, target: Location) -> None:
    try:
        os.makedirs(target.parent.path, exist_ok=True)
        os.replace(source.path, target.path)
    except OSError:  # A mounted bucket may not rename.
        target.write(source.read())
