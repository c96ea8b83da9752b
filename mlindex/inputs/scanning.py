"""The first pass over a source: formats, dialects, types and exact counts."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyarrow as pa

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.input import Input
from mlindex.inputs.base.kinds import extension
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.base.rejects import Faults, write_rejects
from mlindex.inputs.base.scan import Origin, Scan
from mlindex.inputs.detect import Detected
from mlindex.inputs.files import Opened, open_file
from mlindex.inputs.formats import memory
from mlindex.inputs.formats.lines import LineFile
from mlindex.inputs.formats.media.context import Context
from mlindex.inputs.formats.media.survey import is_media, locate_media, survey_media
from mlindex.inputs.formats.spans import survey_files
from mlindex.inputs.schema import SourceSchema
from mlindex.storage import Location
from mlindex.wording import counted, option

_MOST_NOTES = 20


def scan(
    inputs: Sequence[Input],
    options: ReadingOptions,
    *,
    run: Runner,
    scratch: Location,
    rejects: Location,
    schema: pa.Schema | None = None,
    shown: pa.Schema | None = None,
    piece_bytes: int = 32 << 20,
    progress: Callable[[int], None] = lambda _: None,
) -> Scan:
    """Read all of `inputs` once, and return pieces that give their records under one schema.

    A bad row raises ManifestError, or with `on_error="skip"` goes to the file `rejects`. Pieces
    may need files under `scratch`, which the caller deletes. On an append, `schema` and `shown` are
    those of the source's last scan. The result has that schema, but for open types that the new
    values settle: the old records must then be `retyped`. `progress` is told input bytes as they
    are done.
    """
    context = Context(options, scratch, piece_bytes, schema, scan)
    surveyed, detected = _survey(inputs, context, run, progress)
    manifests = locate_media(surveyed, context, run)
    faults = [faults for manifest in manifests for faults in manifest.faults if faults.count]
    filled = [m for m in manifests if m.rows]
    if not filled and all(isinstance(one.data, pa.Table | pa.RecordBatch) for one in inputs):
        filled = manifests  # An empty table still has fields, unlike an empty file.
    if not any(manifest.columns for manifest in filled) and (schema is None or inputs):
        raise _nothing_in(manifests, faults, detected)

    source = SourceSchema(filled, options.types or {}, schema, shown)
    pieces, unsure, origins = [], [], []
    for manifest in filled:
        fitted, needs_check = source.pieces(manifest)
        pieces += fitted
        name = None if manifest.name == memory.NAME else manifest.name
        origins += [Origin(name, manifest.path_field)] * len(fitted)
        unsure += fitted if needs_check else []
    for _ in run(piece.check for piece in unsure):
        pass
    if faults:
        write_rejects(faults, rejects)
    notes = _merged((m.name, note) for m in manifests for note in (m.description, *m.notes))
    notes += [*source.notes, *_unused(options, inputs, detected)]
    warnings = _merged((m.name, warning) for m in manifests for warning in m.warnings)
    warnings += source.warnings
    rejected = sum(some.count for some in faults)
    damaged = [name for manifest in manifests for name in manifest.damaged]
    return Scan(source.schema, pieces, notes, rejected, warnings, source.shown, damaged, origins)


def _survey(
    inputs: Sequence[Input],
    context: Context,
    run: Runner,
    progress: Callable[[int], None],
) -> tuple[list[Manifest], list[Detected]]:
    """The inputs' surveys in order, and what was detected of those that are manifest files."""
    options, scratch, piece_bytes = context.options, context.scratch, context.piece_bytes
    skipped = scratch if options.on_error == "skip" else None
    files = [one for one in inputs if one.location and not is_media(one, options)]
    opened = _open_files(files, context, skipped, run, progress)
    of_lines = [one.file for one in opened if isinstance(one.file, LineFile)]
    surveyed = iter(survey_files(of_lines, run, skipped, piece_bytes, progress))
    of_files = (next(surveyed) if isinstance(file, LineFile) else file for _, file in opened)

    manifests = []
    for media, group in itertools.groupby(inputs, key=lambda one: is_media(one, options)):
        if media:
            manifests += survey_media(list(group), context, run, progress)
            continue
        for one in group:
            rest = (options.types or {}, scratch, Faults(skipped, memory.NAME), piece_bytes)
            manifests.append(
                next(of_files) if one.location else memory.survey_memory(one.data, *rest)
            )
    return manifests, [one.detected for one in opened]


def _open_files(
    files: Sequence[Input],
    context: Context,
    skipped: Location | None,
    run: Runner,
    progress: Callable[[int], None],
) -> list[Opened]:
    opened, expected = [], tuple(context.schema.names if context.schema else ())
    # The first file goes alone, since its fields help to tell the others' headers.
    for some in (files[:1], files[1:]):
        arguments = (context.options, expected, skipped, context.piece_bytes)
        tasks = [partial(open_file, file, *arguments) for file in some]
        documents = any(extension(str(file.name)) == "json" for file in some)
        for file, one in zip(some, run(tasks, holds_gil=documents), strict=True):
            opened.append(one)
            if isinstance(one.file, Manifest):
                for faults in one.file.faults:
                    faults.check()
                progress(file.size)
            elif one.detected.table:
                expected = expected or one.detected.table.names
    return opened


def _nothing_in(
    manifests: Sequence[Manifest], faults: Sequence[Faults], detected: Sequence[Detected]
) -> ManifestError:
    if not manifests:
        return ManifestError("The source has no inputs.")
    name, why = _named([manifest.name for manifest in manifests]), manifests[0].description
    if faults:
        first = next(iter(faults[0].entries()))
        why = f"every row is bad; the first: {first['reason']}"
    elif any(one.table and one.table.header is not None for one in detected):
        why = f"there is only a header; if that line is a record, pass {option('header', False)}"
    return ManifestError(f"There are no records in {name} ({why}).")


def _merged(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """Each remark about an input, said once for all the inputs that it is true of."""
    files = dict[str, list[str]]()
    for name, remark in remarks:
        files.setdefault(remark, []).append(name.rpartition("/")[2] or name)
    notes = [f"{_named(names)}: {note}" for note, names in files.items()]
    more = len(notes) - _MOST_NOTES
    return notes if more <= 1 else [*notes[:_MOST_NOTES], f"and {more:,} more like these"]


def _named(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {counted(len(names) - 1, 'other')}"


def _unused(
    options: ReadingOptions, inputs: Sequence[Input], detected: Sequence[Detected]
) -> Iterable[str]:
    """Options may be meant for a build's other sources, so one that does not apply is no error."""
    media = any(is_media(one, options) for one in inputs)
    if options.fields and not media and not any(one.table for one in detected):
        yield (
            f"{option('fields')} was not used: it names the columns of delimited text, and "
            f"{option('columns')} selects fields"
        )
    if options.records and not any(one.records for one in detected):
        yield f"{option('records')} was not used: it applies to a JSON object that holds records"
