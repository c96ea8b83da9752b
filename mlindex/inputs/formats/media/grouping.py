"""Which files of a folder or an archive make one record. It goes by their names alone.

A name is a stem and an extension. A stem may end in a *tag*, as `0.mask` and `0_mask` do. If the
other names show that a tag stands for a part of a record, it is cut off, and what remains is the
record's key. Otherwise it belongs to the key, as the stray dot of `St. Paul.jpg` does.

The names wait in a temporary database on disk, so a record's files need not be adjacent.
"""

import itertools
import operator
import posixpath
import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from mlindex.errors import ManifestError
from mlindex.inputs.base.kinds import IMAGES, MEDIA, RANKS, SOUNDS, is_bookkeeping
from mlindex.inputs.base.options import InputOptions
from mlindex.wording import counted, option

SIDECARS = ("txt", "cls", "json")
MAX_PARTS = 1000

_COMPRESSIONS = ("gz", "bz2", "xz", "zst", "zstd")
_TAG = re.compile(r"(?i)(?:\.[a-z][\w-]*){0,8}\.[\w-]+$|[_-][a-z]+$")
_MARK = re.compile("[._-]")
_SPLIT_WORDS = "train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?|eval(?:uation)?"
_SPLIT = re.compile(rf"(?i)(?<![a-z])(?:{_SPLIT_WORDS})(?![a-z])[\d_-]*")
_CONTAINER = re.compile(r"(?i)(?:images?|imgs?|jpegimages|audios?|wavs?|clips|videos?|data)[\d_-]*")
_ANNOTATION = re.compile(
    r"(?i)(?:mask|seg|label|annotation|caption|transcript|depth|gt|ground_?truth)s?|segmentation\w*"
)

_STEMS = """
CREATE TABLE stems AS SELECT stem, name, base, tag, max(media) media FROM files GROUP BY stem
"""
# For each tag, the number of stems with it that: share their base with another stem; lie beside
# their bare base; beside a bare base that is media; are media that shares its base with media.
_TAGS = """
WITH bases AS (SELECT base, count(*) stems, sum(media) media FROM stems WHERE tag > '' GROUP BY 1)
SELECT own.tag, min(own.name), sum(bases.stems > 1 OR bare.stem NOT NULL), count(bare.stem),
    total(bare.media), sum(own.media AND bases.media + ifnull(bare.media, 0) > 1)
FROM stems own JOIN bases USING (base) LEFT JOIN stems bare ON bare.stem = own.base
WHERE own.tag > '' GROUP BY own.tag
"""
_BY_KEY = """
SELECT key, name, stem, kind, payload FROM (SELECT {key} key, rowid number, * FROM files)
ORDER BY min(number) OVER (PARTITION BY key), number
"""


class File(NamedTuple):
    """`suffix` is what follows the key, in lower case."""

    name: str
    suffix: str
    payload: Any


class FileGroup(NamedTuple):
    """One record's files. `main` is its medium, and is among them. `label` is its folder's name."""

    key: str
    main: File | None
    files: list[File]
    label: str | None


@dataclass
class LeftOut:
    """The files that are in no record: how many there are of each suffix, and the first."""

    suffixes: Counter[str] = field(default_factory=Counter)
    example: str = ""

    def add(self, name: str, suffix: str) -> None:
        if not is_bookkeeping(posixpath.basename(name)):
            is_known = suffix in self.suffixes or len(self.suffixes) < MAX_PARTS
            self.suffixes[suffix if is_known else ""] += 1
            self.example = self.example or name

    def update(self, other: "LeftOut") -> None:
        self.suffixes += other.suffixes
        self.example = self.example or other.example

    def __str__(self) -> str:
        return (
            f"left out {counted(self.suffixes.total(), 'file')} without media of the same name, "
            f"such as {self.example}. To add annotations to the records, put them in a table with "
            f"each record's path or key, and pass that to {option('join')}"
        )


def split_kind(name: str) -> tuple[str, str]:
    """A name's stem, and its extension in lower case. That may be two, as in `jpg.txt`."""
    base = name.rfind("/") + 1
    dot = name.rfind(".", base)
    if dot < 0:
        return name, ""
    last = name[dot + 1 :].lower()
    before = -1 if last in MEDIA else name.rfind(".", base, dot)
    if before >= 0 and (last in _COMPRESSIONS or name[before + 1 : dot].lower() in MEDIA):
        dot = before
    return name[:dot], name[dot + 1 :].lower()


@lru_cache(4096)
def rank(suffix: str, chosen: Sequence[str] | None) -> tuple[bool, int, str] | None:
    """The file with the lowest rank is a record's medium. One with None is not media."""
    last = suffix.rpartition(".")[2]
    if chosen is None:
        return (last != suffix, RANKS[last], suffix) if last in RANKS else None
    names = [name.lower().removeprefix(".") for name in chosen]
    found = next((name for name in names if f".{suffix}".endswith(f".{name}")), None)
    found = suffix if suffix in names else found
    return None if found is None else (found != suffix, names.index(found), suffix)


def is_medium(name: str, chosen: Sequence[str] | None) -> bool:
    """Whether a file of this name may be a record's medium."""
    return rank(name[name.rfind("/") + 1 :].partition(".")[2].lower(), chosen) is not None


class FileGrouper:
    """The files of the folder or archive `name`. First `add` them all, and then take `groups`."""

    def __init__(self, name: str, options: InputOptions, *, is_folder: bool) -> None:
        self._name, self._options, self._is_folder = name, options, is_folder
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE files (name, stem, kind, base, tag, media, payload)")
        self._database.create_function("key_of", 1, lambda stem: self._split(stem)[0])
        self._folders: set[str] = set()
        self._media_folders: set[str] = set()
        self._tags: set[str] = set()  # Those that stand for parts.
        self._moved: dict[str, tuple[str, str]] = {}  # See `_annotation_folders`.
        self._lesser: set[str] = set()  # The suffixes of media, such as masks, that need a medium.
        self._has_tags = False
        self._splits_media = is_folder and options.earlier_rules
        self.media_kinds: set[str] = set()
        self.left_out = LeftOut()

    def close(self) -> None:
        self._database.close()

    def add(self, files: Iterable[tuple[str, bytes | int]]) -> None:
        """Take each file's path from the top, with any payload."""
        self._database.executemany("INSERT INTO files VALUES (?,?,?,?,?,?,?)", self._rows(files))

    def payload_of(self, name: str) -> Any:
        """That of the file with this name, or None."""
        self._database.execute("CREATE INDEX IF NOT EXISTS by_name ON files (name)")
        query = "SELECT max(payload) FROM files WHERE name IN (?1, './' || ?1)"
        return self._database.execute(query, [posixpath.normpath(name)]).fetchone()[0]

    def groups(self, load: Callable[[Any], Any]) -> Iterator[FileGroup]:
        """The records, in the order of their first files. Raises ManifestError if in doubt.

        Each file's payload is what `load` makes of the one that was added.
        """
        options = self._options
        if not options.earlier_rules:
            self._moved = _annotation_folders(self._folders, self._media_folders)
            if self._has_tags and not options.dotted_names:
                self._learn_tags()
            if self._tags or self._moved or len(self.media_kinds) > 1:
                self._learn_media()
        labels = _labels(self._media_folders - self._moved.keys() or self._folders, options)
        needs_media, used = bool(self.media_kinds or options.media), 0
        is_cut = self._tags or self._moved or options.earlier_rules
        by_key = self._database.execute(_BY_KEY.format(key="key_of(stem)" if is_cut else "stem"))
        for key, rows in itertools.groupby(by_key, operator.itemgetter(0)):
            files = [
                File(name, self._suffix(stem, kind) if is_cut else kind, load(payload))
                for _, name, stem, kind, payload in itertools.islice(rows, MAX_PARTS + 1)
            ]
            if len(files) > MAX_PARTS:
                raise self._too_many(files[0].name)
            media = self._media_among(files)
            if needs_media and (not media or media[0].suffix in self._lesser):
                for file in files:
                    self.left_out.add(file.name, file.suffix)
                continue
            used += len(files)
            label = labels.get(key.rpartition("/")[0])
            if self._splits_media and len(media) > 1:
                others = [file for file in files if file not in media]
                yield from (FileGroup(key, main, [main, *others], label) for main in media)
            else:
                yield FileGroup(key, media[0] if media else None, files, label)
        if self.left_out.suffixes.total() > used and not (options.media or options.earlier_rules):
            raise self._mostly_left_out()

    def _rows(self, files: Iterable[tuple[str, bytes | int]]) -> Iterator[tuple[Any, ...]]:
        chosen = self._options.media
        for name, payload in files:
            stem, kind = split_kind(name)
            if not kind:
                self.left_out.add(name, kind)
                continue
            folder, media = stem.rpartition("/")[0], is_medium(name, chosen)
            self._folders.add(folder)
            if media:
                self._media_folders.add(folder)
                self.media_kinds.add(kind)
            if found := _TAG.search(stem, max(len(folder) + 1, len(stem) - 200)):
                self._has_tags = True
                yield name, stem, kind, stem[: found.start()], found[0].lower(), media, payload
            else:
                yield name, stem, kind, None, "", media, payload

    def _learn_tags(self) -> None:
        """Find the tags that stand for parts."""
        run, doubtful = self._database.execute, dict[str, str]()
        run(_STEMS)
        run("CREATE INDEX by_stem ON stems (stem)")
        bases = "CASE WHEN tag LIKE '.%' THEN base ELSE stem END"
        (keys,) = run(f"SELECT count(DISTINCT {bases}) FROM stems").fetchone()

        def recurs(count: float) -> bool:
            return count >= max(keys / 10, 2 if keys > 2 else 1)

        told_parts = self._options.dotted_names is False
        for tag, example, shared, beside_any, beside_media, rivals in run(_TAGS):
            is_annotation = bool(_ANNOTATION.fullmatch(tag[1:]))
            if tag.startswith("."):
                may_be = is_annotation or beside_any or recurs(shared) or (told_parts and shared)
                is_word = not any(map(str.isdigit, tag))
                is_sure = is_word and (beside_media or shared > keys / 2)
            else:  # Many a plain name ends in `_cat`.
                may_be, is_sure = recurs(beside_media), False
            if may_be and (is_sure or is_annotation or told_parts or not rivals):
                self._tags.add(tag)
            elif may_be:
                doubtful[tag] = example
            if len(self._tags) > MAX_PARTS:
                raise self._too_many(example)
        if 0 < len(doubtful) <= MAX_PARTS:  # More cannot be the fields of a record.
            raise self._doubt(max(doubtful.values()))

    def _learn_media(self) -> None:
        """Look at the keys with several media files, to tell which suffixes are lesser ones."""
        query = "SELECT key_of(stem) key, name, stem, kind FROM files WHERE media ORDER BY key"
        leading, following, twins = Counter[str](), Counter[str](), Counter[str]()
        example = ""
        for _, rows in itertools.groupby(self._database.execute(query), operator.itemgetter(0)):
            files = [File(name, self._suffix(*ends), None) for _, name, *ends in rows]
            media = self._media_among(files)
            leading.update(file.suffix for file in media[:1])
            for file in media[1:]:
                following[file.suffix] += 1
                if _are_alike(file.suffix, media[0].suffix):
                    twins[file.suffix] += 1
                    example = example or file.name
        self._lesser = {suffix for suffix in following if "." in suffix}
        if self._options.media is not None:  # They were chosen, in an order.
            return
        if twins and twins.total() <= leading.total() / 2:
            if self._options.dotted_names is None:
                raise self._doubt(example)
            self._splits_media = self._options.dotted_names
        if not self._splits_media:
            self._lesser |= {*twins, *(following - leading)}

    def _split(self, stem: str) -> tuple[str, str]:
        """A stem's key, and what comes before the extension in its file's suffix."""
        options, tags = self._options, ""
        if options.earlier_rules and not (self._is_folder or options.dotted_names):
            dot = stem.find(".", stem.rfind("/") + 1)
            return (stem, "") if dot < 0 else (stem[:dot], f"{stem[dot + 1 :].lower()}.")
        while self._tags and (found := self._last_tag(stem)):
            stem, tags = stem[:found], f"{stem[found + 1 :].lower()}.{tags}"
        if self._moved:
            folder, _, base = stem.rpartition("/")
            if folder in self._moved:
                folder, tag = self._moved[folder]
                return f"{folder}/{base}", f"{tag}.{tags}"
        return stem, tags

    def _last_tag(self, stem: str) -> int | None:
        """Where the longest ending of `stem` begins that stands for a part."""
        marks = _MARK.finditer(stem, stem.rfind("/") + 2)
        return next((m.start() for m in marks if stem[m.start() :].lower() in self._tags), None)

    def _suffix(self, stem: str, kind: str) -> str:
        return self._split(stem)[1] + kind

    def _media_among(self, files: Sequence[File]) -> list[File]:
        """The best first. A mask or other annotation is media only if it was chosen."""
        chosen = self._options.media
        media = [
            f for f in files if rank(f.suffix, chosen) or (chosen and is_medium(f.name, chosen))
        ]
        if chosen is None and (self._tags or self._moved):
            media = [f for f in media if not any(map(_ANNOTATION.fullmatch, f.suffix.split(".")))]
        if len(media) > 1:
            media.sort(key=lambda file: rank(file.suffix, chosen) or (True, len(RANKS), ""))
        return media

    def _doubt(self, example: str) -> ManifestError:
        return ManifestError(
            f"In {self._name}, files such as {example} are named like the media beside them. If "
            f"each is a record, pass {option('dotted_names', True)}. If they are parts of one "
            f"record, such as its views or its mask, pass {option('dotted_names', False)}."
        )

    def _too_many(self, example: str) -> ManifestError:
        return ManifestError(
            f"In {self._name}, files such as {example} are named as parts of a record, and that "
            f"makes more than the limit of {MAX_PARTS:,} fields. If each is a record, pass "
            f"{option('dotted_names', True)}."
        )

    def _mostly_left_out(self) -> ManifestError:
        found = [suffix for suffix, _ in self.left_out.suffixes.most_common() if suffix]
        others = [suffix for suffix in found if suffix not in SIDECARS][:1] or found[:1]
        advice = [f"If those are the media, pass {option('media', others)}."] if others else []
        if kinds := sorted(self.media_kinds):
            advice.append(f"To read only the others, pass {option('media', kinds)}.")
        return ManifestError(
            f"Most files of {self._name} would be left out, such as {self.left_out.example}. "
            + (" ".join(advice) or "A file needs an extension.")
        )


def _are_alike(first: str, second: str) -> bool:
    """Whether two suffixes are plain extensions of the same sort of media, as jpg and png are."""
    sorts = {(suffix in IMAGES, suffix in SOUNDS) for suffix in (first, second)}
    return first != second and {first, second} <= MEDIA and len(sorts) == 1


def _annotation_folders(folders: set[str], with_media: set[str]) -> dict[str, tuple[str, str]]:
    """For a folder such as `labels/train`, the one that it annotates and its tag.

    Here those are `images/train` and `labels`.
    """
    containers = dict[tuple[str, ...], str]()
    for steps in (folder.split("/") for folder in sorted(with_media)):
        for depth, step in enumerate(steps):
            if _CONTAINER.fullmatch(step):
                containers.setdefault(tuple(steps[:depth]), step)
    moved = {}
    for folder in folders if containers else ():
        steps = folder.split("/")
        for depth, step in enumerate(steps):
            if _ANNOTATION.fullmatch(step) and (other := containers.get(tuple(steps[:depth]))):
                moved[folder] = "/".join([*steps[:depth], other, *steps[depth + 1 :]]), step.lower()
    return moved


def _labels(folders: set[str], options: InputOptions) -> dict[str, str]:
    """The names of the folders that are classes.

    `train` and `images` are not, unless they lie among classes, as `train` does beside `ship`.
    """
    siblings = defaultdict[str, set[str]](set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            siblings[folder].add(name)

    @lru_cache(None)
    def holds_classes(parent: str) -> bool:
        names = siblings[parent]
        splits = sum(bool(_SPLIT.fullmatch(name)) for name in names)
        return splits < 2 and sum(map(_is_generic, names)) <= len(names) / 2

    labels = {}
    for folder in folders:
        parent, _, name = folder.rpartition("/")
        if name.strip(".") and (
            options.earlier_rules or not _is_generic(name) or holds_classes(parent)
        ):
            labels[folder] = name
    return labels


def _is_generic(folder: str) -> bool:
    return bool(_SPLIT.search(folder) or _CONTAINER.fullmatch(folder))
