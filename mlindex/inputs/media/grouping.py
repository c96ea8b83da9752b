"""Which files of a folder or an archive make one record. It goes by their names alone.

A name is a stem and an extension. The files of a record share a *key*, and differ in the *suffix*
that follows it. At first those are the stem and the extension. Two rules then change some of them:

- A stem may end in a *tag*, as `0.left` and `0_points` do. If the other names show that a tag
  stands for a part of a record, it moves to the suffix. Otherwise it stays, as in `St. Paul.jpg`.
- A path may have a word for an *annotation*, as `masks/0.png` does. It gets the key of the medium
  with the same *gist*, which is a path without such words and without those like `images`. Where
  `target/` lies beside `source/` alone, those two count as such words.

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
from functools import lru_cache, partial
from typing import Any, NamedTuple

from mlindex.errors import ManifestError
from mlindex.inputs.base.input import (
    IMAGES,
    MEDIA,
    RANKS,
    SIDECARS,
    SOUNDS,
    as_media_option,
    extension,
    is_bookkeeping,
    is_medium,
    rank,
    split_kind,
)
from mlindex.inputs.base.options import InputOptions
from mlindex.wording import counted, option

MAX_PARTS = 1000

_TAG = re.compile(r"(?i)(?:\.[a-z][\w-]*){0,8}\.[\w-]+$|[_-][a-z]+$")
_MARK = re.compile("[._-]")
_SPLIT_WORDS = "train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?|eval(?:uation)?"
_SPLIT = re.compile(rf"(?i)(?<![a-z])(?:{_SPLIT_WORDS})(?![a-z])[\d_-]*")
_WORD = "(?<![A-Za-z])(?i:{})(?=[^A-Za-z]|[A-Z][a-z]|$)"
_CONTAINERS = "(?:image|img|jpegimage|audio|wav|clip|video)s?|rgb|data"
_ANNOTATIONS = (
    "(?:mask|seg|label|(?-i:ann)|annotation|caption|transcript|depth|gt|ground_?truth)s?"
    "|segmentation[a-z]*"
)
_CONTAINER = re.compile(rf"(?i)(?:{_CONTAINERS})[\d_-]*")
_ANNOTATION = re.compile(_WORD.format(_ANNOTATIONS))
_ROLE = re.compile(_WORD.format(f"{_CONTAINERS}|{_ANNOTATIONS}"))
# Two folders that may be two classes, or else hold the halves of the same records.
_PAIRS = (
    *(("source", "target"), ("src", "tgt"), ("input", "target"), ("input", "output")),
    *(("noisy", "clean"), ("blur", "sharp"), ("lr", "hr"), ("lq", "hq"), ("low", "high")),
    *(("before", "after"), ("left", "right")),
)

_STEMS = """
CREATE TABLE stems AS SELECT key stem, name, base, tag, max(media) media FROM files GROUP BY key;
CREATE INDEX by_stem ON stems (stem);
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
# Each key with `words` for annotations gets an `owner`: the medium of its gist with fewer of them.
# It `has_twin` if there is such a medium whose name has the same first number.
_ANNOTATED = """
CREATE TABLE keys AS SELECT key, name, max(media) media, words(key) words, count_words(key) count,
    gist(key) gist, number(key) number FROM files GROUP BY key;
CREATE INDEX by_gist ON keys (gist, count) WHERE media;
CREATE INDEX by_number ON keys (number, count) WHERE media;
CREATE TABLE annotated AS SELECT key, name, media, words,
    (SELECT key FROM keys WHERE media AND gist = own.gist AND count < own.count ORDER BY count)
        AS owner,
    EXISTS (SELECT * FROM keys WHERE media AND number = own.number AND count < own.count)
        AS has_twin
FROM keys own WHERE count;
CREATE INDEX by_words ON annotated (words);
CREATE INDEX annotated_by_key ON annotated (key);
"""
# For the keys with the same words: one with its name and owner, and how many there are, have an
# owner, are media, and are media with a twin.
_KINDS_OF_ANNOTATION = """
SELECT words, key, name, max(ifnull(owner, '')), count(*), count(owner), sum(media),
    sum(media AND has_twin) FROM annotated GROUP BY words
"""
_ATTACH = """
UPDATE files SET suffix = :tag || '.' || suffix,
    key = ifnull((SELECT owner FROM annotated WHERE key = files.key), key)
WHERE key IN (SELECT key FROM annotated WHERE words = :words)
"""
_CUT = "UPDATE files SET key = substr(key, 1, end_of_key(key)), suffix = suffix_of(key, suffix)"
_IN_ORDER = """
SELECT key, name, suffix, payload FROM files own
ORDER BY (SELECT min(rowid) FROM files WHERE key = own.key), rowid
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


class FileGrouper:
    """The files of the folder or archive `name`. First `add` them all, and then take `groups`."""

    def __init__(self, name: str, options: InputOptions, *, is_folder: bool) -> None:
        self._name, self._options, self._is_folder = name, options, is_folder
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE files (name, key, suffix, base, tag, media, payload)")
        self._folders: set[str] = set()
        self._media_folders: set[str] = set()
        self._lesser: set[str] = set()  # The suffixes of media, such as masks, that need a medium.
        self._no_labels: set[str] = set()  # Such as `source`, once `target` is attached to it.
        self._has_tags = self._has_annotations = False
        self._splits_media = is_folder and options.earlier_rules
        self.media_kinds: set[str] = set()
        self.left_out = LeftOut()

    def close(self) -> None:
        self._database.close()

    def add(self, files: Iterable[tuple[str, bytes | int]]) -> None:
        """Take each file's path from the top, with any payload."""
        self._database.executemany("INSERT INTO files VALUES (?,?,?,?,?,?,?)", self._rows(files))

    def extensions(self) -> Counter[str]:
        """How many files have each extension. Ask before taking `groups`."""
        counts, query = Counter[str](), "SELECT suffix, count(*) FROM files GROUP BY 1 LIMIT ?"
        for suffix, count in self._database.execute(query, [MAX_PARTS]):
            counts[extension(f".{suffix}") or suffix] += count
        return counts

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
        self._database.execute("CREATE INDEX by_key ON files (key)")
        if not options.earlier_rules:
            self._apply_rules()
        elif not (self._is_folder or options.dotted_names):
            self._cut(_at_first_dot)
        labels = _labels(self._media_folders or self._folders, options)
        labels = {key: name for key, name in labels.items() if name.lower() not in self._no_labels}
        needs_media, used = bool(self.media_kinds or options.media), 0
        in_order = self._database.execute(_IN_ORDER)
        for key, rows in itertools.groupby(in_order, operator.itemgetter(0)):
            files = [
                File(name, suffix, load(payload))
                for _, name, suffix, payload in itertools.islice(rows, MAX_PARTS + 1)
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
        lost = self.left_out.suffixes.items()
        if options.dotted_names is False:  # It says what annotations are, however many.
            used += sum(count for suffix, count in lost if _ANNOTATION.match(suffix))
        if self.left_out.suffixes.total() > used and not (options.media or options.earlier_rules):
            raise self._mostly_left_out()

    def _rows(self, files: Iterable[tuple[str, bytes | int]]) -> Iterator[tuple[Any, ...]]:
        chosen, last, folder, base, tag = self._options.media, None, "", None, ""
        for name, payload in files:
            stem, kind = split_kind(name)
            if not kind:
                self.left_out.add(name, kind)
                continue
            if stem != last:  # A record's files are usually adjacent.
                last, folder = stem, stem.rpartition("/")[0]
                found = _TAG.search(stem, max(len(folder) + 1, len(stem) - 200))
                base, tag = (stem[: found.start()], found[0].lower()) if found else (None, "")
                self._folders.add(folder)
                self._has_tags |= bool(found)
                self._has_annotations |= bool(_ANNOTATION.search(stem))
            if media := is_medium(name, chosen):
                self._media_folders.add(folder)
                self.media_kinds.add(kind)
            yield name, stem, kind, base, tag, media, payload

    def _apply_rules(self) -> None:
        """Give each file its final key and suffix."""
        tags = self._tags_of_parts() if self._has_tags and not self._options.dotted_names else set()
        if tags:
            self._cut(partial(_at_tags, tags))
        pairs = _pairs_among(self._media_folders)
        self._has_annotations |= bool(pairs)
        if self._has_annotations:
            self._attach_annotations({tag[1:] for tag in tags}, pairs)
        if tags or self._has_annotations or len(self.media_kinds) > 1:
            self._find_lesser_media()

    def _cut(self, end_of_key: Callable[[str], int]) -> None:
        """Move the end of each stem to its suffix."""

        def suffix_of(stem: str, kind: str) -> str:
            rest = stem[end_of_key(stem) + 1 :].lower()
            return f"{rest}.{kind}" if rest else kind

        self._database.create_function("end_of_key", 1, end_of_key)
        self._database.create_function("suffix_of", 2, suffix_of)
        self._database.execute(_CUT)

    def _tags_of_parts(self) -> set[str]:
        run, tags, doubtful = self._database.execute, set[str](), list[str]()
        self._database.executescript(_STEMS)
        bases = "CASE WHEN tag LIKE '.%' THEN base ELSE stem END"
        (keys,) = run(f"SELECT count(DISTINCT {bases}) FROM stems").fetchone()
        recurs, told_parts = partial(_recurs, among=keys), self._options.dotted_names is False
        for tag, example, shared, beside_any, beside_media, rivals in run(_TAGS):
            is_annotation = bool(_ANNOTATION.fullmatch(tag[1:]))
            if tag.startswith("."):
                may_be = is_annotation or beside_any or recurs(shared) or (told_parts and shared)
                is_word = not any(map(str.isdigit, tag))
                is_sure = is_word and (beside_media or shared > keys / 2)
            else:  # Many a plain name ends in `_cat`.
                may_be, is_sure = recurs(beside_media), False
            if may_be and (is_sure or is_annotation or told_parts or not rivals):
                tags.add(tag)
            elif may_be:
                doubtful.append(example)
            if len(tags) > MAX_PARTS:
                raise self._too_many(example)
        if 0 < len(doubtful) <= MAX_PARTS:  # More cannot be the fields of a record.
            raise self._doubt(max(doubtful))
        return tags

    def _attach_annotations(self, tags: set[str], pairs: Sequence[tuple[str, str]]) -> None:
        """Give annotations the keys of their media. Those that have none will be left out."""
        database, told = self._database, self._options.dotted_names
        halves = re.compile(_any_folder(name for pair in pairs for name in pair))
        annotation = re.compile(f"{_ANNOTATION.pattern}|{_any_folder(name for _, name in pairs)}")

        def words_in(key: str) -> list[str]:
            return [word.lower() for word in annotation.findall(key)]

        database.create_function("words", 1, lambda key: ".".join(words_in(key)))
        database.create_function("count_words", 1, lambda key: len(words_in(key)))
        database.create_function("gist", 1, lambda key: _gist(halves.sub("", key)))
        database.create_function("number", 1, _number)
        database.executescript(_ANNOTATED)
        (keys,) = database.execute("SELECT count(*) FROM keys WHERE media").fetchone()
        kinds, attached = database.execute(_KINDS_OF_ANNOTATION).fetchall(), set[str]()
        for words, key, name, owner, count, owned, media, twins in kinds:
            is_paired = owned >= count / 2
            if not media:
                is_sure = owned > 0
            elif folders := set(key.split("/")[:-1]) - set(owner.split("/")):
                # `train_masks` annotates `train`, but `face_mask` may be a class beside `face`.
                rest = "".join(_gist(_SPLIT.sub("", folder)) for folder in folders)
                is_sure = is_paired and not any(map(str.isalpha, rest))
            else:
                is_sure = is_paired and not told and _recurs(owned, among=keys - media)
            is_usual = words in tags or _recurs(twins, among=keys)
            may_be = is_paired or (is_usual and twins >= media / 2)
            if is_sure or (media and may_be and told is False):
                tag = ".".join(words_in(key)[len(words_in(owner)) :])
                database.execute(_ATTACH, {"words": words, "tag": tag})
                self._lesser |= {f"{tag}.{kind}" for kind in self.media_kinds}
                attached.add(words)
            elif media and may_be and told is None:
                raise ManifestError(
                    f"In {self._name}, files such as {name} may belong to the other media, as "
                    "masks and targets do. If each is a record, pass "
                    f"{option('dotted_names', True)}. Otherwise pass "
                    f"{option('dotted_names', False)}, which attaches each to the medium of the "
                    "same name, or else leaves it out."
                )
        found = database.execute("SELECT key, words FROM keys WHERE media")
        plain = (key for key, words in found if words not in attached)
        self._media_folders = {key.rpartition("/")[0] for key in plain}
        self._no_labels = {first for first, second in pairs if second in attached}

    def _find_lesser_media(self) -> None:
        """Look at the keys with several media files, to tell which of them lead."""
        query = "SELECT key, name, suffix FROM files WHERE media ORDER BY key"
        leading, following, twins = Counter[str](), Counter[str](), Counter[str]()
        example = ""
        for _, rows in itertools.groupby(self._database.execute(query), operator.itemgetter(0)):
            files = [File(name, suffix, None) for _, name, suffix in rows]
            media = self._media_among(files)
            leading.update(file.suffix for file in media[:1])
            for file in media[1:]:
                following[file.suffix] += 1
                if _are_alike(file.suffix, media[0].suffix):
                    twins[file.suffix] += 1
                    example = example or file.name
        self._lesser |= {suffix for suffix in following if "." in suffix}
        if self._options.media is not None:  # They were chosen, in an order.
            return
        if twins and twins.total() <= leading.total() / 2:
            if self._options.dotted_names is None:
                raise self._doubt(example)
            self._splits_media = self._options.dotted_names
        if not self._splits_media:
            self._lesser |= {*twins, *(following - leading)}

    def _media_among(self, files: Sequence[File]) -> list[File]:
        """The best first. A mask or other annotation is media only if it was chosen."""
        chosen = self._options.media
        if chosen is None:
            media = [file for file in files if rank(file.suffix, None)]
            if self._has_annotations and not self._options.earlier_rules:
                media = [file for file in media if not _ANNOTATION.search(file.suffix)]
        else:
            media = [f for f in files if rank(f.suffix, chosen) or is_medium(f.name, chosen)]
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
        if self.media_kinds:
            advice.append(f"To read only the others, pass {as_media_option(self.media_kinds)}.")
        return ManifestError(
            f"Most files of {self._name} would be left out, such as {self.left_out.example}. "
            + (" ".join(advice) or "A file needs an extension.")
        )


def _are_alike(first: str, second: str) -> bool:
    """Whether two suffixes are plain extensions of the same sort of media, as jpg and png are."""
    sorts = {(suffix in IMAGES, suffix in SOUNDS) for suffix in (first, second)}
    return first != second and {first, second} <= MEDIA and len(sorts) == 1


def _recurs(count: float, *, among: int) -> bool:
    """Whether so many of some keys are a pattern, and not an accident."""
    return count >= max(among / 10, 2 if among > 2 else 1)


def _at_first_dot(stem: str) -> int:
    dot = stem.find(".", stem.rfind("/") + 1)
    return len(stem) if dot < 0 else dot


def _at_tags(tags: set[str], stem: str) -> int:
    """Where the `tags` begin in which `stem` ends."""
    marks = (mark.start() for mark in _MARK.finditer(stem, stem.rfind("/") + 2))
    start = next((start for start in marks if stem[start:].lower() in tags), None)
    return len(stem) if start is None else _at_tags(tags, stem[:start])


def _pairs_among(folders: set[str]) -> list[tuple[str, str]]:
    """Those of `_PAIRS` that lie side by side, with nothing else there but annotations."""
    found = [
        {name.lower() for name in names if _gist(name)} for names in _siblings(folders).values()
    ]
    return [pair for pair in _PAIRS if set(pair) in found]


def _any_folder(names: Iterable[str]) -> str:
    """A pattern for a folder in a path that has one of these names."""
    return f"(?<![^/])(?i:{'|'.join(names) or '(?!)'})(?=/)"


def _gist(key: str) -> str:
    """The same for `train_images/0` and `train_masks/0_mask`."""
    steps = (_ROLE.sub("", step).strip("._- ") for step in key.split("/"))
    return "/".join(filter(None, steps))


def _number(key: str) -> str | None:
    found = re.search(r"\d+", key.rpartition("/")[2])
    return found[0] if found else None


def _labels(folders: set[str], options: InputOptions) -> dict[str, str]:
    """The names of the folders that are classes.

    `train` and `images` are not, unless they lie among classes, as `train` does beside `ship`.
    """
    siblings = _siblings(folders)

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


def _siblings(folders: set[str]) -> dict[str, set[str]]:
    """The names in each folder that holds some of `folders`, or leads to them."""
    siblings = defaultdict[str, set[str]](set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            siblings[folder].add(name)
    return siblings


def _is_generic(folder: str) -> bool:
    return bool(_SPLIT.search(folder) or _CONTAINER.fullmatch(folder))
