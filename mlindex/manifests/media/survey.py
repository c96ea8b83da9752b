"""The scan's way in to media."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mlindex.manifests.inputs import Input
from mlindex.manifests.manifest import Manifest
from mlindex.manifests.media import folders
from mlindex.manifests.media.context import Context
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.rejects import Faults
from mlindex.manifests.tasks import Runner, Scan


def is_media(one: Input, options: ReadingOptions) -> bool:
    """Whether an input is for `survey_media`, and not a manifest."""
    return one.media is not None


def survey_media(
    files: Sequence[Input], context: Context, run: Runner, progress: Callable[[int], None]
) -> list[Manifest]:
    """The records of media files, in their order."""
    options, scratch = context.options, context.scratch

    def scan_metadata(table: Input) -> Scan:
        reading = replace(options, probe=False, types=None)
        return context.scan([table], reading, run=run, scratch=scratch, rejects=scratch / "rejects")

    manifest = folders.survey_media(
        files,
        options,
        run=run,
        scan_metadata=scan_metadata,
        scratch=scratch,
        faults=Faults(scratch if options.on_error == "skip" else None),
        piece_bytes=context.piece_bytes,
        progress=progress,
    )
    return [manifest]


def locate_media(manifests: Sequence[Manifest], context: Context, run: Runner) -> list[Manifest]:
    """The manifests, with paths in place of the media that their fields hold."""
    return list(manifests)
