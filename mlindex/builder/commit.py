"""Making a new version current.

Creating roots/N.json is the commit, and only one writer can do it. index.json is a copy for
readers; for writers the highest root is current, so they mend a copy that a crash left behind.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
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
    ForeignRootError,
    Root,
    SourceMeta,
    encode_root,
    read_root,
    root_path,
)
from mlindex.storage import Location

Mode: TypeAlias = Literal["create", "append", "overwrite"]


@dataclass(frozen=True)
class Transaction:
    """One writer's change to the index in `folder`, which was at `version` (0: none) at first.

    `base` is the root that is appended to.
    """

    folder: Location
    mode: Mode
    version: int
    base: Root | None

    @classmethod
    def begin(cls, folder: Location, mode: Mode) -> "Transaction":
        published = _published(folder)
        version = _highest(folder, published.version if published else _highest_listed(folder))
        if version and mode != "overwrite":
            if published is None or published.version < version:
                published = read_root(folder, version)
                _publish(folder, published)
            if mode == "create":
                raise _exists(folder)
        return cls(folder, mode, version, published if mode == "append" else None)

    def source(self, name: str) -> SourceMeta | None:
        return _by_name(self.base).get(name)

    def commit(self, sources: Sequence[SourceMeta], writer: str) -> Root:
        """Add the version in which `sources` are as given."""
        _published(self.folder)  # Another program's index.json may have appeared meanwhile.
        version, base = self.version, self.base
        while True:
            merged = _by_name(base) | {source.name: source for source in sources}
            root = Root(
                version + 1,
                base.base_version if base else version + 1,
                writer,
                datetime.now(UTC).isoformat(timespec="seconds"),
                tuple(merged.values()),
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
            self._check_rebase(base, sources)

    def _check_rebase(self, theirs: Root, sources: Sequence[SourceMeta]) -> None:
        """Raise, unless our change can follow that of another writer without undoing it."""
        if self.mode == "create":
            raise _exists(self.folder)
        found = _by_name(theirs)
        shared = [s.name for s in sources if found.get(s.name) != self.source(s.name)]
        if self.mode == "overwrite":
            change = "changed it"
        elif self.base and theirs.base_version != self.base.base_version:
            change = "overwrote it"
        elif shared:
            change = f"changed its source {shared[0]!r}"
        else:
            return
        raise ConflictError(
            f"Nothing was committed to {self.folder}: during this build, another writer {change} "
            f"(version {theirs.version}). Run the build again."
        )


def _by_name(root: Root | None) -> dict[str, SourceMeta]:
    return {source.name: source for source in root.sources} if root else {}


def _exists(folder: Location) -> IndexExistsError:
    return IndexExistsError(
        f"There is already an index at {folder}. Pass --append to add to it, or --overwrite to "
        "replace it."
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
