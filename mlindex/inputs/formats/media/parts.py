"""An archive's members as the parts of records, by WebDataset's rules."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from mlindex.inputs.base.kinds import RANKS, TABLES, extension, is_bookkeeping
from mlindex.inputs.base.options import ReadingOptions
from mlindex.inputs.formats.media.metadata import Metadata
from mlindex.inputs.formats.media.remarks import Remark, Remarks
from mlindex.inputs.formats.media.sidecars import add_members, caption_of, label_of, value_of
from mlindex.inputs.types.shapes import Record
from mlindex.wording import option

SIDECARS = ("txt", "cls", "json")
MAX_PART_NAMES = 1000

_OWN_FIELDS = ("path", "key", "caption", "label")


class Part(NamedTuple):
    """A member. `suffix` is what follows its key, in lower case, and `path` its range path.

    `data` is the content of what may be a sidecar, and `probed` what probing found.
    """

    suffix: str
    name: str
    path: str
    data: bytes | None
    probed: Record | None
    problem: str | None


class BadMemberError(Exception):
    """A member that spoils its record. The arguments are its name and the reason."""


def split_name(name: str, *, dotted: bool) -> tuple[str, str]:
    """A member's key and suffix. The suffix is empty if it has no extension."""
    base = name.rfind("/") + 1
    dot = name.rfind(".", base) if dotted else name.find(".", base)
    return (name, "") if dot < 0 else (name[:dot], name[dot + 1 :].lower())


@lru_cache(4096)
def rank(suffix: str, chosen: Sequence[str] | None) -> tuple[int, int, str] | None:
    """The part with the lowest rank is a record's `path`. One with None is not media."""
    last = suffix.rpartition(".")[2]
    if chosen is None:
        return (last != suffix, RANKS[last], suffix) if last in RANKS else None
    names = [name.lower().removeprefix(".") for name in chosen]
    found = suffix if suffix in names else last
    return (found != suffix, names.index(found), suffix) if found in names else None


@dataclass
class Records:
    """Makes the records of one archive. `media` are the extensions of its media, if it has any."""

    options: ReadingOptions
    media: Sequence[str]
    metadata: Metadata
    remarks: Remarks
    _made: int = 0
    _dotted: Counter[str] = field(default_factory=Counter)
    _dotted_example: str = ""

    def of(self, key: str, members: Sequence[Part]) -> Iterator[Record]:
        """A key's record, or one for each of its rows of metadata. It may raise BadMemberError."""
        options = self.options
        parts = {part.suffix: part for part in members}
        ranks = sorted(filter(None, [rank(suffix, options.media) for suffix in parts]))
        if not ranks and self._is_left_out(members):
            return
        main = parts.get(ranks[0][2]) if ranks else None
        rows = self.metadata.take(_plain(main.name)) if main else []
        for part in members:
            if part.problem or parts[part.suffix] is not part:
                raise BadMemberError(part.name, part.problem or "the archive holds it twice")
        record: Record = {"path": None, "key": key}
        details = self._read_sidecars(record, parts, ranks[0][2] if len(ranks) == 1 else None)
        if main is None and len(parts) == 1:
            (main,) = parts.values()
        for suffix, part in parts.items():
            name = f".{suffix}" if suffix in _OWN_FIELDS else suffix
            record["path" if part is main else name] = part.path
        if main is None:
            del record["path"]
        add_members(record, details)
        label = key.rpartition("/")[0].rpartition("/")[2].strip(".")
        if label and "label" not in record and not self.metadata.covers(_plain(key)):
            record["label"] = label
            self.remarks.labelled(label)
        self._made += 1
        for _, _, suffix in ranks[1:]:
            if "." in suffix and "." in ranks[0][2]:
                self._dotted[suffix] += 1
                self._dotted_example = self._dotted_example or parts[suffix].name
        probed = main.probed or {} if main else {}
        if not rows:
            yield record | probed if probed else record
        for row in rows:
            own = {name: record[name] for name in ("path", "key")}
            if row.get("key", key) != key:
                own["metadata.key"] = row["key"]
            yield record | row | probed | own

    def finish(self) -> None:
        """Warn if the dotted names look like separate files, and not like parts that recur."""
        counts = self._dotted.values()
        # `_dotted` lacks the names of the main parts, so cat.0.jpg and cat.1.jpg count only once.
        is_numbered = all(suffix.partition(".")[0].isdigit() for suffix in self._dotted)
        names = len(counts) + is_numbered
        if counts and (names >= max(self._made, 2) or min(counts) == 1 < self._made):
            self.remarks.add(Remark.DOTTED, self._dotted_example, option("dotted_names", True))

    def _is_left_out(self, members: Sequence[Part]) -> bool:
        """Whether a key without media is no record."""
        name = members[0].name
        base = name.rpartition("/")[2]
        if self.options.media is not None:
            self.remarks.add(Remark.NOT_CHOSEN, name)
            return True
        if self.media and (is_bookkeeping(base) or extension(base) in TABLES):
            self.remarks.add(Remark.DOCUMENT, name)
            return True
        if self.media:
            self.remarks.add(Remark.NO_MEDIA, name, option("media", list(self.media)))
        return False

    def _read_sidecars(self, record: Record, parts: dict[str, Part], only: str | None) -> Record:
        """Move the caption and the class from `parts` to `record`, and return the JSON's members.

        `only` is the suffix of the record's media, if it has just one such part.
        """
        encoding, details = self.options.encoding, {}
        captions = ["txt", f"{only}.txt", f"{only.rpartition('.')[0]}.txt"] if only else ["txt"]
        part = next((parts[suffix] for suffix in captions if suffix in parts), None)
        try:
            if part and part.suffix != only and part.data is not None:
                record["caption"] = caption_of(part.data, encoding)
                del parts[part.suffix]
            if (part := parts.get("cls")) and part.suffix != only and part.data is not None:
                record["label"] = label_of(part.data, encoding)
                del parts["cls"]
            if (part := parts.get("json")) and part.suffix != only and part.data is not None:
                value = value_of(part.data, encoding)
                if isinstance(value, dict):  # Any other value stays a part.
                    details = value
                    del parts["json"]
        except ValueError as error:
            raise BadMemberError(part and part.name, str(error)) from None
        return details


def _plain(name: str) -> str:
    return name.removeprefix("./").lstrip("/")
