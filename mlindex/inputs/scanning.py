"""The first pass over a source: formats, dialects, types and exact counts.

The readers of media are imported where they are used, since most builds have no need of them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyarrow as pa

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.dialect import TextLayout
from mlindex.inputs.base.input import Input, extension, is_media
from mlindex.inputs.base.manifest import Manifest, Origin, Scan, ScanSetting
from mlindex.inputs.base.options import InputFlag, InputOptions
from mlindex.inputs.base.rejects import Faults, write_rejects
from mlindex.inputs.detect.head import Head
from mlindex.inputs.detect.table import detect_table
from mlindex.inputs.formats import ARCHIVES, CSV, NAMES, format_named, format_of, memory
from mlindex.inputs.formats.lines import LineFile, survey_files
from mlindex.inputs.formats.tokens import spare_halves
from mlindex.inputs.schema import SourceSchema
from mlindex.storage import Location
from mlindex.wording import counted, option

_MOST_NOTES = 20

# The command line's flags, by the name of each option.
INPUT_FLAGS: dict[str, InputFlag] = {
    field.name: flag._replace(help=flag.help.format(formats=", ".join(NAMES)))
    for field in dataclasses.fields(InputOptions)
    if (flag := field.metadata.get("flag"))
}


def scan(
    inputs: Sequence[Input],
    options: InputOptions,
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
    if options.format and options.format not in ARCHIVES:
        format_named(options.format)
    setting = ScanSetting(options, scratch, piece_bytes, schema, scan)
    manifests = _survey(inputs, setting, run, progress)
    if any(manifest.holding_bytes for manifest in manifests):
        from mlindex.inputs.media.embedded import locate_media

        locate_media(manifests, setting, run)
    faults = [faults for manifest in manifests for faults in manifest.faults if faults.count]
    filled = [m for m in manifests if m.rows]
    if not filled and all(isinstance(one.data, pa.Table | pa.RecordBatch) for one in inputs):
        filled = manifests  # An empty table still has fields, unlike an empty file.
    if not any(manifest.columns for manifest in filled) and (schema is None or inputs):
        raise _nothing_in(manifests, faults)

    source = SourceSchema(filled, options.types or {}, schema, shown)
    pieces, origins = [], []
    for manifest, fitted in zip(filled, source.pieces(run), strict=True):
        name = None if manifest.name == memory.NAME else manifest.name
        pieces += fitted
        origins += [Origin(name, manifest.path_field)] * len(fitted)
    if faults:
        write_rejects(faults, rejects)
    notes = _merged((m.name, note) for m in manifests for note in (m.description, *m.notes))
    notes += [*source.notes, *_unused(options, manifests)]
    warnings = _merged((m.name, warning) for m in manifests for warning in m.warnings)
    warnings += source.warnings
    rejected = sum(some.count for some in faults)
    damaged = [name for manifest in manifests for name in manifest.damaged]
    return Scan(source.schema, pieces, notes, rejected, warnings, source.shown, damaged, origins)


def detect_layout(file: Input, options: InputOptions) -> TextLayout | None:
    """How a file would be read, if it is delimited text."""
    head = Head(file, options)
    is_text = format_of(head) is CSV and not head.is_blank
    return detect_table(head).layout if is_text else None


def _survey(
    inputs: Sequence[Input], setting: ScanSetting, run: Runner, progress: Callable[[int], None]
) -> list[Manifest]:
    """The inputs' surveys, in order."""
    options = setting.options
    spare = spare_halves(inputs, options.format)
    progress(sum(one.size for one in spare))
    inputs = [one for one in inputs if one not in spare] if spare else inputs
    files = [one for one in inputs if one.location and not is_media(one, options)]
    opened = _open_files(files, setting, run, progress)
    of_lines = [file for file in opened if isinstance(file, LineFile)]
    surveyed = iter(survey_files(of_lines, setting, run, progress))
    of_files = (next(surveyed) if isinstance(file, LineFile) else file for file in opened)

    manifests = []
    for media, group in itertools.groupby(inputs, key=lambda one: is_media(one, options)):
        if media:
            from mlindex.inputs.media.survey import survey_media

            manifests += survey_media(list(group), setting, run, progress)
            continue
        for one in group:
            manifests.append(
                next(of_files) if one.location else memory.survey_memory(one.data, setting)
            )
    return manifests


def _open_files(
    files: Sequence[Input], setting: ScanSetting, run: Runner, progress: Callable[[int], None]
) -> list[Manifest | LineFile]:
    opened, expected = [], tuple(setting.schema.names if setting.schema else ())
    # The first file goes alone, since its fields help to tell the others' headers.
    for some in (files[:1], files[1:]):
        setting = dataclasses.replace(setting, expected=expected)
        tasks = [partial(_open_file, file, setting) for file in some]
        documents = any(extension(str(file.name)) == "json" for file in some)
        for file, one in zip(some, run(tasks, holds_gil=documents), strict=True):
            opened.append(one)
            if isinstance(one, Manifest):
                for faults in one.faults:
                    faults.check()
                progress(file.size)
            else:
                expected = expected or one.names
    return opened


def _open_file(file: Input, setting: ScanSetting) -> Manifest | LineFile:
    head = Head(file, setting.options)
    return format_of(head).survey(head, setting)


def _nothing_in(manifests: Sequence[Manifest], faults: Sequence[Faults]) -> ManifestError:
    if not manifests:
        return ManifestError("The source has no inputs.")
    name, why = _named([manifest.name for manifest in manifests]), manifests[0].description
    if faults:
        first = next(iter(faults[0].entries()))
        why = f"every row is bad; the first: {first['reason']}"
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


def _unused(options: InputOptions, manifests: Sequence[Manifest]) -> Iterable[str]:
    """Options may be meant for a build's other sources, so one that does not apply is no error."""
    used = {name for manifest in manifests for name in manifest.used}
    if options.copy_media:  # Then `media` may name fields of paths.
        used.add("media")
    named = f"fields of bytes that {option('media')} names"
    media = f"it applies to folders of media, to archives, and to {named}"
    purposes = {
        "fields": f"it names the columns of delimited text, and {option('columns')} selects fields",
        "records": "it applies to a JSON object that holds records",
        "eos": "it applies to a flat file of tokens",
        "media": media,
        "probe": media,
    }
    for name, purpose in purposes.items():
        if manifests and name not in used and getattr(options, name) != getattr(InputOptions, name):
            yield f"{option(name)} was not used: {purpose}"
