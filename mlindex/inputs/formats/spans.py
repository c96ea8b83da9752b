"""Surveying files of lines in parallel, and deciding their quoting by the whole file."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.dialect import quoting_in_doubt, quoting_wins
from mlindex.inputs.base.manifest import Manifest
from mlindex.inputs.formats.csv import Delimited
from mlindex.inputs.formats.lines import LineFile, SpanSurvey, survey_span
from mlindex.storage import Location
from mlindex.wording import counted, option, spelled


class _FileSurvey:
    """One way of reading one file, and the surveys of its spans so far."""

    def __init__(self, file: LineFile, piece_bytes: int) -> None:
        self.file, self.spans = file, file.spans(piece_bytes)
        self.surveys = dict[int, SpanSurvey]()
        self.sound = 0  # So many surveys are known to begin where a record does.
        self.tally = Counter[str]()

    @property
    def settled(self) -> bool:
        """Whether nothing so far suggests that reading quotes the other way would help."""
        parser = self.file.parser
        if not isinstance(parser, Delimited) or parser.layout.settled:
            return True
        return parser.dialect.quoting and not (self.tally["against"] or self.tally["doubtful"])

    def todo(self) -> Iterator[tuple[int, int, bool]]:
        """The spans to survey (again), each with its start and whether that is exact."""
        if not self.surveys:
            yield from ((i, start, i == 0) for i, (start, _) in enumerate(self.spans))
            return
        for index in range(self.sound, len(self.spans)):
            end = self.surveys[index - 1].end
            if end is None and index == self.sound:
                return
            if end is not None and end != self.surveys[index].piece.start:
                yield index, end, True

    def accept(self, index: int, survey: SpanSurvey) -> None:
        if index < self.sound:
            return  # The first guess proved right after all.
        self.surveys[index] = survey
        while following := self.surveys.get(self.sound):
            if self.sound and self.surveys[self.sound - 1].end != following.piece.start:
                return
            following.faults.lines_before = self.file.lines_before + self.tally["lines"]
            self.tally.update(following.tally)
            self.sound += 1
            if self.settled:
                following.faults.check()

    def other_quoting(self) -> LineFile | None:
        """The file with its quotes read the other way, if that is worth a try."""
        parser = self.file.parser
        if not isinstance(parser, Delimited) or parser.layout.settled:
            return None
        dialect = parser.dialect
        if not (quoting_in_doubt(dialect, self.tally) if dialect.quoting else self.tally["bad"]):
            return None
        layout = replace(parser.layout, dialect=replace(dialect, quoting=not dialect.quoting))
        return replace(self.file, parser=replace(parser, layout=layout))

    def manifest(self) -> Manifest:
        """The sum of the file's spans."""
        file, surveys = self.file, [self.surveys[index] for index in range(self.sound)]
        manifest = Manifest(str(file.text.location), "", warnings=list(file.warnings))
        for survey in surveys:
            survey.faults.check()
            manifest.faults.append(survey.faults)
            manifest.learn(survey.columns)
        parser = file.parser.finish(manifest, self.tally)
        manifest.pieces += [replace(survey.piece, parser=parser) for survey in surveys]
        manifest.description = ", ".join([manifest.description, *file.text.traits])
        return manifest


def survey_files(
    files: Sequence[LineFile],
    run: Runner,
    scratch: Location,
    skipped: Location | None,
    piece_bytes: int,
    progress: Callable[[int], None],
) -> list[Manifest]:
    """Bad rows go under `skipped`; without it, the first one is raised."""
    readings = [_FileSurvey(file, piece_bytes) for file in files]
    survey = partial(survey_span, scratch=scratch, skipped=skipped)
    _survey(readings, run, survey, progress)
    others = {
        index: _FileSurvey(other, piece_bytes)
        for index, reading in enumerate(readings)
        if (other := reading.other_quoting())
    }
    _survey(list(others.values()), run, survey, lambda _: None)
    for index, second in others.items():
        readings[index] = _better(readings[index], second)
    return [reading.manifest() for reading in readings]


def _survey(
    readings: list[_FileSurvey],
    run: Runner,
    survey_span: Callable[..., SpanSurvey],
    progress: Callable[[int], None],
) -> None:
    """Survey all spans, and again those that began at the wrong place, until none did.

    A round corrects at least the first such span of each file, and usually all of them.
    """
    while jobs := [(reading, *todo) for reading in readings for todo in reading.todo()]:
        tasks = (
            partial(survey_span, reading.file, start, reading.spans[index][1], exact)
            for reading, index, start, exact in jobs
        )
        holds_gil = any(reading.file.parser.holds_gil for reading in readings)
        for (reading, index, *_), survey in zip(jobs, run(tasks, holds_gil=holds_gil), strict=True):
            if index not in reading.surveys:
                start, stop = reading.spans[index]
                progress(min(stop, reading.file.text.size) - (start if index else 0))
            reading.accept(index, survey)


def _better(first: _FileSurvey, second: _FileSurvey) -> _FileSurvey:
    parser = first.file.parser
    assert isinstance(parser, Delimited)
    quoted, plain = (first, second) if parser.dialect.quoting else (second, first)
    verdict = quoting_wins(parser.dialect, quoted.tally, plain.tally)
    if verdict is None:
        # Rows that do need their quotes have too many fields without them.
        fitted = {"ragged": True} if plain.tally["bad"] and not parser.layout.ragged else {}
        rows = plain.tally["rows"] + (plain.tally["bad"] if fitted else 0)
        raise ManifestError(
            f"{first.file.text.location}: a quote opens on one line and closes on a later one, "
            f"yet those lines are records by themselves. Pass {option('quoting', 'csv')} for "
            f"{counted(quoted.tally['rows'], 'record')}, or "
            f"{spelled(quoting='none', **fitted)} for {rows:,}."
        )
    return quoted if verdict else plain
