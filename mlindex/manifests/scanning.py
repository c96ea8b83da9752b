"""The first pass over a source: formats, dialects, types and exact counts."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from mlindex.errors import ManifestError
from mlindex.manifests.delimited.parser import Delimited
from mlindex.manifests.detect.formats import open_file
from mlindex.manifests.inputs import Input, extension
from mlindex.manifests.manifest import Manifest
from mlindex.manifests.media.context import Context
from mlindex.manifests.media.survey import is_media, locate_media, survey_media
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.readers import memory
from mlindex.manifests.readers.lines import LineFile
from mlindex.manifests.readers.spans import survey_files
from mlindex.manifests.rejects import Faults, write_rejects
from mlindex.manifests.tasks import Runner, Scan
from mlindex.manifests.types.schema import SourceSchema
from mlindex.storage import Location
from mlindex.wording import counted

_MOST_NOTES = 20


def scan(
    inputs: Sequence[Input],
    options: ReadingOptions,
    *,
    run: Runner,
    scratch: Location,
    rejects: Location,
    schema: pa.Schema | None = None,
    piece_bytes: int = 32 << 20,
    progress: Callable[[int], None] = lambda _: None,
) -> Scan:
    """Read all of `inputs` once, and return pieces that give their records under one schema.

    A bad row raises ManifestError, or with `on_error="skip"` goes to the file `rejects`. Pieces
    may need files under `scratch`, which the caller deletes. On an append, `schema` is the
    source's own, and the result has exactly that. `progress` is told input bytes as they are done.
    """
    scanner = _Scanner(run, scratch, piece_bytes)
    result = scanner.scan(inputs, options, schema, progress)
    if rejected := sum(faults.count for faults in scanner.faults):
        write_rejects(scanner.faults, rejects)
    return replace(result, rejected=rejected)


@dataclass
class _Scanner:
    run: Runner
    scratch: Location
    piece_bytes: int
    faults: list[Faults] = field(default_factory=list)

    def scan(
        self,
        inputs: Sequence[Input],
        options: ReadingOptions,
        schema: pa.Schema | None,
        progress: Callable[[int], None],
    ) -> Scan:
        context = Context(options, self.scratch, self.piece_bytes, schema, scan)
        manifests = locate_media(self._survey(inputs, context, progress), context, self.run)
        faults = [faults for manifest in manifests for faults in manifest.faults if faults.count]
        self.faults += faults
        filled = [m for m in manifests if any(chunk.rows for chunk in m.chunks)]
        if not filled and all(isinstance(one.data, pa.Table | pa.RecordBatch) for one in inputs):
            filled = manifests  # An empty table is no accident, and has fields all the same.
        if not any(manifest.columns for manifest in filled) and (schema is None or inputs):
            raise _nothing_in(manifests, faults)
        source = SourceSchema(filled, options.types or {}, schema)
        pieces, unsure = [], []
        for manifest in filled:
            fitted, needs_check = source.pieces(manifest)
            pieces += fitted
            unsure += fitted if needs_check else []
        for _ in self.run(piece.check for piece in unsure):
            pass
        notes = _merged((m.name, note) for m in manifests for note in (m.description, *m.notes))
        notes += [*source.notes, *_unused(options, inputs, manifests)]
        warnings = _merged((m.name, warning) for m in manifests for warning in m.warnings)
        return Scan(source.schema, pieces, notes, 0, warnings)

    def _survey(
        self, inputs: Sequence[Input], context: Context, progress: Callable[[int], None]
    ) -> list[Manifest]:
        options = context.options
        expected: Sequence[str] = context.schema.names if context.schema else ()
        skipped = self.scratch if options.on_error == "skip" else None
        files = [one for one in inputs if one.location and not is_media(one, options)]
        opened = list[LineFile | Manifest]()
        # The first file's fields help to tell the others' headers.
        for some in (files[:1], files[1:]):
            arguments = (options, expected, skipped, self.piece_bytes)
            tasks = [partial(open_file, file, *arguments) for file in some]
            documents = any(extension(str(file.name)) == "json" for file in some)
            for file, found in zip(some, self.run(tasks, holds_gil=documents), strict=True):
                opened.append(found)
                if isinstance(found, Manifest):
                    for faults in found.faults:
                        faults.check()
                    progress(file.size)
                elif isinstance(found.parser, Delimited):
                    expected = expected or found.parser.names
        of_lines = [found for found in opened if isinstance(found, LineFile)]
        surveyed = iter(survey_files(of_lines, self.run, skipped, self.piece_bytes, progress))
        of_files = (next(surveyed) if isinstance(found, LineFile) else found for found in opened)

        manifests = []
        for media, group in itertools.groupby(inputs, key=lambda one: is_media(one, options)):
            if media:
                manifests += survey_media(list(group), context, self.run, progress)
                continue
            for one in group:
                rest = (options.types or {}, self.scratch, Faults(skipped, memory.NAME))
                manifests.append(
                    next(of_files)
                    if one.location
                    else memory.survey_memory(one.data, *rest, self.piece_bytes)
                )
        return manifests


def _nothing_in(manifests: Sequence[Manifest], faults: Sequence[Faults]) -> ManifestError:
    if not manifests:
        return ManifestError("The source has no inputs.")
    name, why = _named([manifest.name for manifest in manifests]), manifests[0].description
    if faults:
        first = next(iter(faults[0].entries()))
        why = f"every row is bad; the first: {first['reason']}"
    elif "a header" in why:
        why = "there is only a header; if that line is a record, pass --no-header"
    return ManifestError(f"There are no records in {name} ({why}).")


def _merged(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """Each remark about an input, said once for all the inputs that it is true of."""
    files = dict[str, list[str]]()
    for name, remark in remarks:
        files.setdefault(remark, []).append(name.rpartition("/")[2] or name)
    notes = [f"{_named(names)}: {note}" for note, names in files.items()]
    more = len(notes) - _MOST_NOTES
    return notes if more <= 1 else [*notes[:_MOST_NOTES], f"and {more:,} more notes"]


def _named(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {counted(len(names) - 1, 'other')}"


def _unused(
    options: ReadingOptions, inputs: Sequence[Input], manifests: Sequence[Manifest]
) -> Iterable[str]:
    """Options may be meant for a build's other sources, so one that does not apply is no error."""
    media = any(is_media(one, options) for one in inputs)
    if options.fields and not media and not any(" header" in m.description for m in manifests):
        yield "--fields was not used: it applies to delimited text; --columns selects fields"
    if options.records and not any("records under" in m.description for m in manifests):
        yield "--records was not used: it applies to a JSON object that holds the records"
