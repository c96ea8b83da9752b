"""`Input`: one file, or some data in memory."""

from dataclasses import dataclass, field
from typing import Any

from mlindex.storage import FileInfo, Location


@dataclass(frozen=True, slots=True)
class Media:
    """What a media file's folder says about it.

    `parts` are the other files of its record, by their suffixes, and `suffix` is its own. `caption`
    is the one of them that is stamped with it.
    """

    suffix: str = ""
    parts: tuple[tuple[str, FileInfo], ...] = ()
    label: str | None = None
    caption: FileInfo | None = None
    metadata: FileInfo | None = None


@dataclass(frozen=True, slots=True)
class Input:
    """A manifest, a media file, an archive or data in memory (which has no name).

    `stamp` changes when the file does.
    """

    name: str | None
    size: int
    stamp: str
    location: Location | None = field(default=None, repr=False)
    data: Any = field(default=None, repr=False, compare=False)
    media: Media | None = field(default=None, repr=False)


def as_input(file: FileInfo, media: Media | None = None) -> Input:
    stamp = file.stamp + (f"+{media.caption.stamp}" if media and media.caption else "")
    name = str(file.location) if media else file.location.identity
    return Input(name, file.size, stamp, file.location, media=media)
