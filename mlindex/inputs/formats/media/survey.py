"""The scan's way in to media."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from mlindex.engine.pieces import Runner
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.kinds import archive_suffix
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import InputOptions
from mlindex.inputs.formats.media.archives import survey_archive
from mlindex.inputs.formats.media.context import MediaContext
from mlindex.inputs.formats.media.embedded import locate_media
from mlindex.inputs.formats.media.folders import survey_folder
from mlindex.inputs.formats.media.grouping import LeftOut

__all__ = ["is_media", "locate_media", "survey_media"]

# Worker processes take a second or more to start, in which one thread indexes a gigabyte of
# pictures. So they are asked for only if there is this much to do.
_LONG_BYTES, _LONG_SECONDS = 2 << 30, 4.0


def is_media(one: Input, options: InputOptions) -> bool:
    """Whether an input is a media file or an archive, and not a manifest."""
    if one.location is None or one.media is not None:
        return one.media is not None
    if options.format is not None:
        return options.format in ("tar", "zip")
    return archive_suffix(one.location.name) is not None


def survey_media(
    files: Sequence[Input], context: MediaContext, run: Runner, progress: Callable[[int], None]
) -> list[Manifest]:
    """The records of media files and archives, in their order. Each archive has a manifest."""
    manifests, left_out, concerned = list[Manifest](), LeftOut(), list[Manifest]()
    for is_loose, group in itertools.groupby(files, key=lambda one: one.media is not None):
        inputs = list(group)
        if is_loose:
            manifests.append(survey_folder(inputs, context, run, progress))
            continue
        for archive, (manifest, more) in zip(inputs, _surveys(inputs, context, run), strict=True):
            manifests.append(manifest)
            if more.suffixes:
                left_out.update(more)
                concerned.append(manifest)
            progress(archive.size)
    for manifest in concerned:  # The scan says it once for all of them.
        is_asked_for = context.options.media is not None and manifest.pieces
        (manifest.notes if is_asked_for else manifest.warnings).append(str(left_out))
    return manifests


def _surveys(
    archives: Sequence[Input], context: MediaContext, run: Runner
) -> Iterator[tuple[Manifest, LeftOut]]:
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
