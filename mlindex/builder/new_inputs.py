"""Which of the inputs that a source is given are to be read, and how."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from mlindex.builder.deriving import Derived
from mlindex.builder.expanding import Given
from mlindex.builder.known_files import KnownFiles
from mlindex.builder.ledger import Ledger
from mlindex.errors import StorageError
from mlindex.inputs import Input, find_inputs
from mlindex.scepter.importing import ScepterLists
from mlindex.stages.options import shared_start
from mlindex.stages.reading import given_reading, reading_flags, reading_options
from mlindex.storage import Location
from mlindex.wording import counted


class NewInputs:
    """The inputs of `given`, compared with those in the `ledger` of the source that it follows.

    Attributes:
        files: The inputs, as new and known ones. Only an append has known ones.
        reading: The options to read them with. An append repeats those of the build.
        stored_reading: Those for the new ledger.
        moved: For a source that is built again, the URLs that its inputs had before.
        rereads: Whether such a source has any input that it had before.
        roots: The folders whose loose media the source has read.
    """

    def __init__(self, given: Given, ledger: Ledger | None, index: Location, appends: bool) -> None:
        settings, storage = given.settings, given.settings.storage_options
        self.stored_reading = (
            ledger.reading if ledger and appends else given_reading(settings.reading)
        )
        stored = (
            self.stored_reading if appends and not isinstance(given.inputs, ScepterLists) else {}
        )
        self._repeated = {name: stored[name] for name in stored if name not in settings.reading}
        self.reading = reading_options({**self._repeated, **settings.reading})
        if isinstance(given.inputs, Derived | ScepterLists):
            found = given.inputs.inputs
        else:
            found = find_inputs(given.inputs, storage, self.reading)

        before = _known_files(ledger, index, appends)
        known = before if appends else KnownFiles(roots=before.roots)
        self.files = known.compare(found, settings.copies, storage)
        self.moved = {} if appends else before.moves(found, self.files.contents, storage)
        self.rereads = bool(self.moved) or any(map(before.has, found))
        self._known = known.with_root(_media_root(given.inputs, found))
        self.roots = self._known.roots

    def notes(self) -> Iterator[str]:
        if flags := reading_flags(self._repeated):
            yield f"read as before, with {' '.join(flags)}"
        if self.files.known:
            yield f"skipped {counted(len(self.files.known), 'file')} that it already has"
        if damaged := self.files.still_damaged:
            count = counted(len(damaged), "damaged archive")
            yield f"left out {count} that had not changed, such as {damaged[0].location}"

    def known_afterwards(self, damaged: Collection[str | None]) -> KnownFiles:
        """For the new ledger. The inputs named in `damaged` gave no records."""
        return self._known.extended(self.files, damaged)


def _known_files(ledger: Ledger | None, index: Location, appends: bool) -> KnownFiles:
    try:
        return ledger.known_files(index) if ledger else KnownFiles()
    except StorageError:
        if appends:
            raise
        return KnownFiles()  # A build afresh is how a damaged source is mended.


def _media_root(given: Any, found: Sequence[Input]) -> str | None:
    """The folder that the user named, below which all the loose media lies."""
    folders = {str(one.name).rpartition("/")[0] for one in found if one.media}
    if not folders:
        return None
    first = given[0] if isinstance(given, list | tuple) else given
    if isinstance(first, str | os.PathLike):
        folders.add(re.sub(r"/[^/]*[*?[{].*", "", str(Location.of(first))))
    return "/".join(shared_start([folder.rstrip("/").split("/") for folder in folders]))
