"""A quick first pass over clean text, so that it is parsed only once, while it is written.

The head of each span and the end of the file are surveyed. Of the rest only the lines are counted,
on the guess that each is one record and holds nothing new. Reading such a piece tests the guess,
and raises WrongGuessError if a survey would have found anything else.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlindex.engine.pieces import Runner
from mlindex.errors import ManifestError
from mlindex.inputs.base.manifest import Columns, Manifest
from mlindex.inputs.base.scan import WrongGuessError
from mlindex.inputs.formats import lines
from mlindex.inputs.formats.lines import Block, Guess, LineFile, Survey, Surveyor, survey_span
from mlindex.inputs.formats.spans import manifest_of

_HEAD_BLOCKS = 2  # JSON's shapes may take one block to learn, and the next confirms them.


class _Skimmer:
    """Surveys blocks until one is regular, and then counts lines up to the file's last block."""

    def __init__(self, surveyor: Surveyor) -> None:
        self._surveyor, self._blocks, self._clean = surveyor, 0, False
        self.guessed: Columns | None = None
        self.surveyed = Counter[str]()

    @property
    def columns(self) -> Columns:
        return self._surveyor.columns

    def survey(self, data: bytes, limit: int, final: bool) -> Block:
        if self.guessed is not None and len(data) >= min(limit, lines.BLOCK_BYTES):
            count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            return Block(len(data), Counter(rows=count, lines=count), self._clean, seen=False)
        block = self._surveyor.survey(data, limit, final)
        self._blocks += 1
        self.surveyed.update(block.tally)
        if self.guessed is None and block.regular:
            self.guessed, self._clean = dict(self.columns), block.clean
        holds = (
            self._blocks < _HEAD_BLOCKS if self.guessed is None else self.guessed == self.columns
        )
        if not (holds and block.is_whole_lines(data)):
            raise WrongGuessError
        return block


def skim_files(
    files: Sequence[LineFile], run: Runner, piece_bytes: int, progress: Callable[[int], None]
) -> list[Manifest | None]:
    """Each file's manifest, or None where it is not worth a guess and needs a survey."""
    skims = {number: list[Survey]() for number, file in enumerate(files) if _worth_skimming(file)}
    asked: list[tuple[int, int]] = []
    done = Counter[int]()

    def tasks() -> Iterator[Callable[[], Survey | None]]:
        for number in list(skims):
            file = files[number]
            for index, (start, stop) in enumerate(file.spans(piece_bytes)):
                if number in skims:
                    asked.append((number, min(stop, file.text.size) - (start if index else 0)))
                    yield partial(_skim_span, file, start, stop, exact=index == 0)

    for job, survey in enumerate(run(tasks())):
        number, size = asked[job]
        if survey is None:
            skims.pop(number, None)
        elif number in skims:
            skims[number].append(survey)
            done[number] += size
            progress(size)
    manifests = [_manifest(f, skims[n]) if n in skims else None for n, f in enumerate(files)]
    progress(-sum(size for number, size in done.items() if manifests[number] is None))
    return manifests


def _worth_skimming(file: LineFile) -> bool:
    return file.text.size > 2 * lines.BLOCK_BYTES and not file.parser.holds_gil


def _skim_span(file: LineFile, start: int, stop: int, *, exact: bool) -> Survey | None:
    skimmer = _Skimmer(file.parser.surveyor())
    try:
        survey = survey_span(file, start, stop, exact, None, skimmer)
    except ManifestError:
        return None  # The survey will say what is wrong, and where it first is.
    return None if survey.faults.count else replace(survey, tally=skimmer.surveyed)


def _manifest(file: LineFile, skims: Sequence[Survey]) -> Manifest | None:
    """None if the spans' heads differ, since what lies between them is then likely to."""
    tally = sum((skim.tally for skim in skims), Counter[str]())
    joined = all(a.end == b.chunk.start for a, b in itertools.pairwise(skims))
    types = [
        {name: column.type for name, column in skim.columns.items()}
        for skim in skims
        if not all(cut.seen for cut in skim.chunk.cuts)
    ]
    if not (joined and file.parser.foretells(tally) and all(one == types[0] for one in types)):
        return None
    guessed = [replace(s, chunk=replace(s.chunk, guess=Guess(s.columns, tally))) for s in skims]
    try:
        return manifest_of(file, guessed, tally)
    except ManifestError:
        return None
