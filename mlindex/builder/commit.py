"""Making a new version current.

Creating roots/N.json is the commit, and only one writer can do it. index.json is a copy for
readers; for writers the highest root is current, so they mend a copy that a crash left behind.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mlindex.errors import (
    ConflictError,
    CorruptIndexError,
    IndexExistsError,
    NotFoundError,
    StorageError,
)
from mlindex.index.root import (
    CURRENT_ROOT,
    Change,
    ForeignRootError,
    Root,
    SourceMeta,
    encode_root,
    next_root,
    read_root,
    root_path,
)
from mlindex.storage import Location, removed_afterwards
from mlindex.wording import option

Mode: TypeAlias = Literal["create", "append", "overwrite", "replace", "update"]


@dataclass(frozen=True)
class Transaction:
    """One writer's change to the index in `folder`, which was at `version` (0: none) at first.

    `base` is the root whose other sources are kept. An overwrite has none, and `replaced` is then
    the root that it replaces, if that can be read.
    """

    folder: Location
    mode: Mode
    version: int
    base: Root | None
    replaced: Root | None = None

    @classmethod
    def begin(cls, folder: Location, mode: Mode) -> "Transaction":
        folder.connection.store.check_commits(folder.path, folder)
        published = _published(folder)
        version = _highest(folder, published.version if published else _highest_listed(folder))
        if version and mode != "overwrite":
            if published is None or published.version < version:
                published = read_root(folder, version)
                _publish(folder, published)
            if mode == "create":
                raise _exists(folder)
        if mode == "overwrite":
            return cls(folder, mode, version, None, published)
        return cls(folder, mode, version, published)

    def source(self, name: str) -> SourceMeta | None:
        return _by_name(self.base).get(name)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Location]:
        """The block in which the work is done and committed, once it is known that it can be.

        It gets a folder for working files, whose name is the writer's ID, and which is removed.
        """
        is_new = self.folder.on_disk and not os.path.lexists(self.folder.path)
        scratch = self.folder / f"scratch/{uuid.uuid4().hex}"
        try:
            with removed_afterwards(scratch):
                self._rehearse(scratch / "commit")
                yield scratch
        except BaseException:
            if is_new:  # Work that failed before it wrote anything leaves no empty folder.
                for name in ("scratch", "tasks", "rejects", ""):
                    with contextlib.suppress(OSError):
                        os.rmdir(os.path.join(self.folder.path, name))
            raise

    def commit(
        self,
        sources: Sequence[SourceMeta],
        writer: str,
        *,
        dropped: Collection[str] = (),
        lineage: Sequence[Change] = (),
    ) -> Root:
        """Add the version in which `sources` are as given, and those named `dropped` are gone.

        An update gives the `lineage` of the partitions that it rewrote.
        """
        _published(self.folder)  # Another program's index.json may have appeared meanwhile.
        version, base = self.version, self.base
        while True:
            root = next_root(
                base,
                sources,
                version=version + 1,
                writer=writer,
                afresh=self.mode == "replace",
                lineage=lineage,
                dropped=dropped,
            )
            file = self.folder / root_path(root.version)
            if file.create(encode_root(root)):
                try:
                    _publish(self.folder, root)
                except StorageError as error:
                    raise StorageError(
                        f"Version {root.version} is committed, so do not add its records again, "
                        f"but readers may not see it until the next build. {error}"
                    ) from None
                return root
            version = _highest(self.folder, root.version)
            base = read_root(self.folder, version)
            self._check_rebase(base, [*(source.name for source in sources), *dropped])

    def _rehearse(self, file: Location) -> None:
        """Make the kinds of write that the commit will, to `file`."""
        try:
            file.rehearse_create()
            if self.version:
                file.write(b"replaced")  # As index.json will be.
        except StorageError as error:
            raise StorageError(f"Nothing can be committed to {self.folder}. {error}") from None

    def _check_rebase(self, theirs: Root, names: Sequence[str]) -> None:
        """Raise, unless our change can follow that of another writer without undoing it."""
        if self.mode == "create":
            raise _exists(self.folder)
        found = _by_name(theirs)
        shared = [name for name in names if found.get(name) != self.source(name)]
        if self.mode == "overwrite":
            change = "changed it"
        elif self.base and self._rebuilt_since(theirs):
            change = "overwrote it"
        elif shared:
            change = f"changed its source {shared[0]!r}"
        else:
            return
        job = "update" if self.mode == "update" else "build"
        raise ConflictError(
            f"Nothing was committed to {self.folder}: during this {job}, another writer {change} "
            f"(version {theirs.version}). Run the {job} again."
        )

    def _rebuilt_since(self, root: Root) -> bool:
        """Whether any version after ours, up to `root`, was neither an append nor an update."""
        while root.base_version > self.version:
            if not read_root(self.folder, root.base_version).lineage:
                return True
            root = read_root(self.folder, root.base_version - 1)
        return False


def _by_name(root: Root | None) -> dict[str, SourceMeta]:
    return {source.name: source for source in root.all_sources} if root else {}


def _exists(folder: Location) -> IndexExistsError:
    return IndexExistsError(
        f"There is already an index at {folder}. Pass {option('append', True)} to add to it, "
        f"{option('replace', True)} to build these sources again and keep the others, or "
        f"{option('overwrite', True)} to drop all its sources."
    )


def _published(folder: Location) -> Root | None:
    """What index.json holds, or None if it is missing, or ours but damaged."""
    try:
        return read_root(folder)
    except NotFoundError:
        return None
    except (ForeignRootError, CorruptIndexError) as error:
        if isinstance(error, CorruptIndexError) and _highest_listed(folder):
            return None
        raise IndexExistsError(
            f"{folder / CURRENT_ROOT} is not the root of an mlindex index, so it is never "
            "replaced. Choose another output, or move it away."
        ) from None


def _highest_listed(folder: Location) -> int:
    names = (file.location.name for file in (folder / "roots").files())
    return max((int(n[:-5]) for n in names if re.fullmatch(r"[1-9][0-9]*\.json", n)), default=0)


def _highest(folder: Location, known: int) -> int:
    while (folder / root_path(known + 1)).exists():
        known += 1
    return known


def _publish(folder: Location, root: Root) -> None:
    """Copy `root` to index.json, and then any later root, whose own copy ours may have replaced."""
    while True:
        (folder / CURRENT_ROOT).write(encode_root(root))
        version = _highest(folder, root.version)
        if version == root.version:
            return
        root = read_root(folder, version)
