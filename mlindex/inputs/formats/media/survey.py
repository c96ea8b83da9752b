"""The scan's way in to media."""

import itertools
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mlindex.engine.pieces import Runner
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.kinds import archive_suffix
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.formats.media.context import Context, MediaManifest
from mlindex.inputs.formats.media.copying import ready_to_copy
from mlindex.inputs.formats.media.embedded import locate_media
from mlindex.inputs.formats.media.folders import survey_folder
from mlindex.inputs.formats.media.remarks import Remarks
from mlindex.wording import counted

__all__ = ["is_media", "locate_media", "survey_media"]

# Worker processes take a second or more to start, in which one thread indexes a gigabyte of
# pictures. So they are asked for only if there is this much to do.
_LONG_BYTES, _LONG_SECONDS = 2 << 30, 4.0


def is_media(one: Input, options: ReadingOptions) -> bool:
    """Whether an input is a media file or an archive, and not a manifest."""
    if one.location is None or one.media is not None:
        return one.media is not None
    if options.format is not None:
        return options.format in ("tar", "zip")
    return archive_suffix(one.location.name) is not None


def survey_media(
    files: Sequence[Input], context: Context, run: Runner, progress: Callable[[int], None]
) -> list[Manifest]:
    """The records of media files and archives, in their order."""
    context = ready_to_copy(context)
    return [
        (survey_folder if loose else _survey_archives)(list(group), context, run, progress)
        for loose, group in itertools.groupby(files, key=lambda one: one.media is not None)
    ]


def _survey_archives(
    archives: Sequence[Input], context: Context, run: Runner, progress: Callable[[int], None]
) -> Manifest:
    names = [str(archive.location) for archive in archives]
    name = names[0] if len(names) == 1 else posixpath.commonprefix(names).rpartition("/")[0]
    description = "an archive" if len(archives) == 1 else counted(len(archives), "archive")
    whole, remarks = MediaManifest(name, description), Remarks()
    for archive, (manifest, more) in zip(archives, _surveys(archives, context, run), strict=True):
        whole.learn(manifest.columns)
        whole.chunks += manifest.chunks
        whole.notes += manifest.notes
        whole.warnings += manifest.warnings
        whole.faults += [faults for faults in manifest.faults if faults.count]
        whole.damaged += manifest.damaged
        remarks.update(more)
        progress(archive.size)
    whole.notes, whole.warnings = (list(dict.fromkeys(x)) for x in (whole.notes, whole.warnings))
    remarks.tell(whole)
    if whole.warnings and not whole.chunks:  # The error for an empty source gives only this.
        whole.description = whole.warnings[0]
    return whole


def _surveys(
    archives: Sequence[Input], context: Context, run: Runner
) -> Iterator[tuple[Manifest, Remarks]]:
    # Only here, since some Pythons are built without sqlite3, bz2 or lzma.
    from mlindex.inputs.formats.media.archives import survey_archive

    tasks = [partial(survey_archive, archive, context) for archive in archives]
    size = sum(archive.size for archive in archives)
    if size >= _LONG_BYTES:
        yield from run(tasks, holds_gil=True)
        return
    # The time depends on how small the members are, which the first archive shows.
    began, first = time.monotonic(), archives[0].size
    yield from run(tasks[:1])
    left = (time.monotonic() - began) * (size - first) / max(first, 1)
    yield from run(tasks[1:], holds_gil=left > _LONG_SECONDS)
