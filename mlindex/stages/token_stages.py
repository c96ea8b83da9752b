"""One source's way through `--tokenize` and `--pack`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mlindex.builder.running import Work
from mlindex.builder.source import Settings
from mlindex.builder.spills import Place
from mlindex.engine.pieces import Piece
from mlindex.errors import ArgumentError
from mlindex.index.arrays import empty_batch
from mlindex.inputs import Faults, write_rejects
from mlindex.stages.buckets import ByRange, ByValue
from mlindex.stages.pack_tasks import Counts, count_tokens, pack_groups
from mlindex.stages.packing import PIECES, RECORD, Documents, Packing
from mlindex.stages.tokenizing import Tokenizing
from mlindex.wording import counted, option

_MOST_NAMED = 12


class TokenStages:
    """Loads the tokenizer. Tasks then run `tokenizing` and `documents`, and `finish` does the rest.

    `options` are the source's, which for an append are the old ones. `settings` are this build's.
    """

    def __init__(
        self, name: str, options: Mapping[str, Any], settings: Settings, first_row: int
    ) -> None:
        self._name, self._skips = name, settings.reading.on_error == "skip"
        self.notes: list[str] = []
        self.tokenizing: Tokenizing | None = None
        if old := options.get("tokenize"):
            new = settings.stages.get("tokenize", old).loaded(settings.storage_options)
            self.tokenizing = new.continuing(old) if old.digest else new
        self._packing = _packing_of(options) if "pack" in options else None
        self.documents = Documents(self._packing, first_row, self._skips) if self._packing else None

    @property
    def options(self) -> dict[str, Any]:
        """The two stages, with what an append must do alike."""
        settled = {"tokenize": self.tokenizing, "pack": self._packing}
        return {name: stage for name, stage in settled.items() if stage is not None}

    def finish(
        self,
        given: pa.Schema,
        shaped: pa.Schema,
        found: Mapping[Place, Sequence[Piece]],
        work: Work,
    ) -> tuple[pa.Schema, Mapping[Place, Sequence[Piece]]]:
        """The stored fields and each place's pieces. The tasks turned `given` into `shaped`."""
        if self.tokenizing is not None:
            self.notes.append(self.tokenizing.note(given))
            given = self.tokenizing.apply(empty_batch(given)).schema
        if (packing := self._packing) is None:
            return shaped, found
        lists, title = shaped.remove(shaped.names.index(RECORD)), f"Packing {self._name}"
        counts = count_tokens(found, packing, lists, self._faults(work), work, title)
        if packing.alike is None and counts.documents:
            # A list that fits most documents was meant to fit all, so the others are bad rows.
            alike = [name for name in lists.names if 2 * counts.matches[name] > counts.documents]
            self._packing = packing = replace(packing, alike=tuple(alike))
            if any(counts.matches[name] < counts.documents for name in alike):
                counts = count_tokens(found, packing, lists, self._faults(work), work, title)
        schema = packing.packed_schema(lists)
        packs = pack_groups(counts, packing, lists, work, title)
        self._note_packs(counts, sum(one.rows for some in packs.values() for one in some), packing)
        if dropped := [name for name in given.names if name not in schema.names]:
            more = f" and {len(dropped) - _MOST_NAMED:,} more" * (len(dropped) > _MOST_NAMED)
            named = f"field{'s' * (len(dropped) > 1)} {', '.join(dropped[:_MOST_NAMED])}{more}"
            self.notes.append(f"dropped the {named}, as packs keep only lists of their tokens")
        self._list_rejects(counts.faults, work)
        return schema, packs

    def _faults(self, work: Work) -> Faults:
        return Faults(work.subfolder() if self._skips else None, self._name)

    def _note_packs(self, counts: Counts, packs: int, packing: Packing) -> None:
        if packs:
            self.notes.append(
                f"packed {counted(counts.documents, 'document')}, of "
                f"{counted(counts.tokens, 'token')}, into {counted(packs, 'record')} of "
                f"{packing.length:,}, {counts.tokens / (packs * packing.length):.1%} full"
            )
        if counts.empty:
            self.notes.append(f"{counted(counts.empty, 'document')} had no tokens")

    def _list_rejects(self, faults: Faults, work: Work) -> None:
        if faults.count:
            file = work.rejects(f"packs-{self._name}")
            write_rejects([faults], file)
            note = f"rejected {counted(faults.count, 'bad row')} in packing, listed in {file}"
            self.notes.append(note)
            if not work.report.shown:
                work.report.warn(f"Source {self._name!r} {note}.")


def _packing_of(options: Mapping[str, Any]) -> Packing:
    """The option `pack`, checked against `bucket`, and with the lists that `columns` names."""
    packing: Packing = options["pack"]
    for part in options["bucket"].parts if "bucket" in options else ():
        if isinstance(part, ByRange | ByValue) and part.operand.field in (packing.field, PIECES):
            raise ArgumentError(
                f"All packs have the same length, so {option('bucket', str(part))} cannot go with "
                f"{option('pack')}. Use one of the two for this source."
            )
    if "columns" not in options:
        return packing
    if packing.field not in options["columns"]:
        raise ArgumentError(f"{option('columns')} leaves out {packing.field}, which is packed.")
    return replace(packing, alike=tuple(name for name in options["columns"] if name != PIECES))
