"""The files that a source has read, by name and by content, so that none is read twice.

A file whose name is known is not opened. Any other is compared by a digest, since it may be a known
one that was moved, linked to or signed anew.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import msgspec
import xxhash

from mlindex.errors import ManifestError, StorageError
from mlindex.inputs import Input
from mlindex.inputs.base.input import archive_suffix
from mlindex.stages.options import shared_start
from mlindex.storage import Location, Pool, StorageOptions
from mlindex.wording import option

Copies = Literal["skip", "add"] | None
Moves = Mapping[str, Sequence[str]]  # The URLs that a file or a folder had, by the one that it has.

STORED = object()  # The `data` of a source of an index, whose stamp is a digest already.

_DAMAGED = "damaged:"  # Goes before the name of an input that was left out whole.
_MOST_WHOLE_BYTES = 4 << 30  # More than this would keep one process reading while a cluster waits.
_SAMPLES, _SAMPLE_BYTES = 4, 16 << 10


class Content(NamedTuple):
    """A manifest or an archive at `url`. A manifest on a disk is digested `whole` as well.

    It `is_alias` if an append skipped it, so that the records have the paths of its twin.
    """

    url: str
    sampled: str
    whole: str | None
    is_alias: bool = False


@dataclass(frozen=True)
class Contents:
    """`files` by their names' hashes. `media` has the hash of each loose file's last name and size.

    They are `partial` if some file was read by a release that kept no digests.
    """

    files: dict[str, Content] = field(default_factory=dict)
    media: frozenset[str] = frozenset()
    partial: bool = False


class Twin(NamedTuple):
    """The file that an input seems to be. `url` is empty if it is not known."""

    url: str
    is_copy: bool


@dataclass
class Comparison:
    """What became of the inputs that were found.

    `copies` are among the `new` ones, with the file that each may be a copy of.
    """

    new: list[Input] = field(default_factory=list)
    known: list[Input] = field(default_factory=list)
    still_damaged: list[Input] = field(default_factory=list)
    copies: list[tuple[Input, str]] = field(default_factory=list)
    contents: dict[str, Content] = field(default_factory=dict)


@dataclass(frozen=True)
class KnownFiles:
    """The hash of each input's stamp, by that of its name, which may be a key that was removed.

    `roots` are the folders whose loose media was read.
    """

    stamps: Mapping[str, str] = field(default_factory=dict)
    contents: Contents = field(default_factory=Contents)
    roots: tuple[str, ...] = ()

    @classmethod
    def of_names(cls, stamps: Mapping[str, str]) -> "KnownFiles":
        return cls({_hash(k): _hash(v) for k, v in stamps.items()}, Contents(partial=True))

    @classmethod
    def decode(cls, stamps: bytes, contents: bytes | None, roots: Sequence[str]) -> "KnownFiles":
        text = stamps.hex()
        return cls(
            {text[at : at + 32]: text[at + 32 : at + 64] for at in range(0, len(text), 64)},
            msgspec.json.decode(contents, type=Contents) if contents else Contents(partial=True),
            tuple(roots),
        )

    def encoded(self) -> tuple[bytes, bytes]:
        stamps = bytes.fromhex("".join(sorted(name + stamp for name, stamp in self.stamps.items())))
        return stamps, msgspec.json.encode(self.contents, order="sorted")

    def __or__(self, other: "KnownFiles") -> "KnownFiles":
        ours, theirs = self.contents, other.contents
        contents = Contents(
            ours.files | theirs.files, ours.media | theirs.media, ours.partial or theirs.partial
        )
        roots = tuple(dict.fromkeys([*self.roots, *other.roots]))
        return KnownFiles({**self.stamps, **other.stamps}, contents, roots)

    def has(self, one: Input) -> bool:
        return self._stamp_of(one) is not None

    def has_changed(self, one: Input) -> bool:
        # A store may have given no time or ETag then, and so only the size.
        return self._stamp_of(one) not in (None, _hash(one.stamp), _hash(f"{one.size}:None"))

    def compare(
        self, found: Sequence[Input], copies: Copies, storage_options: StorageOptions | None
    ) -> Comparison:
        """Sort `found` into new and known inputs. Data in memory is always new."""
        result, unnamed = Comparison(), []
        for one in found:
            if self.has(one):
                result.known.append(one)
            elif one.name and self.stamps.get(_hash(_DAMAGED + one.name)) == _hash(one.stamp):
                result.still_damaged.append(one)
            else:
                unnamed.append(one)
        stale = (one for one in result.known if self.has_changed(one) or not self._content(one))
        with Pool(16) as pool:
            wanted = [one for one in (*unnamed, *stale) if _has_content(one)]
            digest = partial(
                _content_of, whole=sum(one.size for one in wanted) <= _MOST_WHOLE_BYTES
            )
            names = (_hash(str(one.name)) for one in wanted)
            result.contents = dict(zip(names, pool.in_order(digest, wanted), strict=True))
            self._check_unchanged(result)
            finder = _TwinFinder(self, found, result.contents, storage_options)
            twins = list(pool.in_order(finder.among_known, unnamed))
        for one, twin in zip(unnamed, twins, strict=True):
            twin = twin or finder.among_new(one)
            if twin and (not twin.is_copy or copies == "skip"):
                result.known.append(one)
                if content := result.contents.get(name := _hash(str(one.name))):
                    result.contents[name] = content._replace(is_alias=True)
                continue
            result.new.append(one)
            if twin and copies is None:
                result.copies.append((one, twin.url or "a file that had another name"))
        return result

    def moves(
        self,
        found: Sequence[Input],
        contents: Mapping[str, Content],
        options: StorageOptions | None,
    ) -> Moves:
        """The other URLs by which the records know the archives and media that are `found`."""
        finder = _TwinFinder(self, found, contents, options)
        moves: dict[str, dict[str, None]] = defaultdict(dict)  # Each has the oldest URL first.
        files = [one for one in found if one.location and self.stamps]
        with Pool(16) as pool:
            for one, urls in zip(files, pool.in_order(finder.former_urls, files), strict=True):
                for new, old in (_moved(one, url) for url in urls):
                    moves[new][old] = None
        return {new: list(olds) for new, olds in moves.items()}

    def with_root(self, root: str | None) -> "KnownFiles":
        if root is None or any(f"{root}/".startswith(f"{old}/") for old in self.roots):
            return self
        return replace(self, roots=(*self.roots, root))

    def extended(self, result: Comparison, damaged: Collection[str | None]) -> "KnownFiles":
        """With the inputs of `result`, of which those named in `damaged` gave nothing."""
        whole = [
            one for one in (*result.known, *result.new) if one.name and one.name not in damaged
        ]
        stamps = {_hash(str(one.name)): _hash(one.stamp) for one in whole}
        files = {name: content for name, content in result.contents.items() if name in stamps}
        media = frozenset(_media_key(one) for one in whole if one.media)
        is_partial = self.contents.partial and not self.stamps.keys() <= stamps.keys()
        for one in (one for one in result.new if one.name and one.name in damaged):
            stamps[_hash(f"{_DAMAGED}{one.name}")] = _hash(one.stamp)
        both = self | KnownFiles(stamps, Contents(files, media))
        return replace(both, contents=replace(both.contents, partial=is_partial))

    def _check_unchanged(self, result: Comparison) -> None:
        """A file that was only touched, or copied back, has the same content."""
        changed = []
        for one in filter(self.has_changed, result.known):
            old, now = self._content(one), result.contents.get(_hash(str(one.name)))
            if not (old and now and old.whole and old.whole == now.whole):
                changed.append(one.name)
        if changed:
            more = f" (and {len(changed) - 1:,} more)" if len(changed) > 1 else ""
            raise ManifestError(
                f"{changed[0]}{more} has changed since it was indexed. Put new records in a new "
                f"file, or build the source again with {option('replace', True)}."
            )

    def _content(self, one: Input) -> Content | None:
        return self.contents.files.get(_hash(str(one.name)))

    def _stamp_of(self, one: Input) -> str | None:
        if one.name is None:
            return None
        stamp = self.stamps.get(_hash(one.name))
        if stamp is None and self.contents.partial and one.location and _is_file(one):
            return self.stamps.get(_hash(one.location.former_identity))
        return stamp


class _TwinFinder:
    """Finds the file that an input with an unknown name is, or is a copy of."""

    def __init__(
        self,
        known: KnownFiles,
        found: Sequence[Input],
        contents: Mapping[str, Content],
        storage_options: StorageOptions | None,
    ) -> None:
        self._known, self._contents, self._options = known, contents, storage_options
        self._olds, self._news = defaultdict(list), defaultdict[str, list[Content]](list)
        for content in known.contents.files.values():
            self._olds[content.sampled].append(content)
        for name, content in contents.items():  # Those of known files that had none until now.
            if name in known.stamps and name not in known.contents.files:
                self._olds[content.sampled].append(content)
        self._lost_stamps = set[str]()
        if known.contents.partial:
            digested = {*known.contents.files, *(_hash(str(one.name)) for one in found)}
            self._lost_stamps = {v for name, v in known.stamps.items() if name not in digested}

    def among_known(self, one: Input) -> Twin | None:
        if one.location is None:
            return None
        if one.media:
            twin = next(self._of_media(one, one.location), None)
        else:
            olds = self._alike(one, self._olds)
            twins = [Twin(old.url, self._is_another(one.location, old.url)) for old in olds]
            twin = max(twins, key=lambda found: found.is_copy, default=None)
        if twin is None and _hash(one.stamp) in self._lost_stamps:
            return Twin("", is_copy=True)
        return twin

    def former_urls(self, one: Input) -> list[str]:
        assert one.location is not None
        if one.media:
            return [twin.url for twin in self._of_media(one, one.location)]
        olds = (old.url for old in self._alike(one, self._olds) if not old.is_alias)
        return [url for url in olds if url != str(one.location)]

    def among_new(self, one: Input) -> Twin | None:
        """Call it for each new input in turn."""
        twin = next((Twin(old.url, is_copy=True) for old in self._alike(one, self._news)), None)
        if own := self._contents.get(_hash(str(one.name))):
            self._news[own.sampled].append(own)
        return twin

    def _alike(self, one: Input, among: Mapping[str, list[Content]]) -> Iterable[Content]:
        own = self._contents.get(_hash(str(one.name)))
        for other in among.get(own.sampled, ()) if own else ():
            if own and not (own.whole and other.whole and own.whole != other.whole):
                yield other

    def _of_media(self, one: Input, location: Location) -> Iterator[Twin]:
        """A loose file is not read for a digest. It is known by its path below a root."""
        if _media_key(one) not in self._known.contents.media:
            return
        parts = str(one.name).split("/")
        for root in self._known.roots:
            for url in ("/".join([root, *parts[at:]]) for at in range(1, len(parts))):
                if url == one.name or (stamp := self._known.stamps.get(_hash(url))) is None:
                    continue
                if not self._is_another(location, url):
                    yield Twin(url, is_copy=stamp != _hash(one.stamp))
                elif Location.of(url, self._options).read() == location.read():
                    yield Twin(url, is_copy=True)

    def _is_another(self, location: Location, url: str) -> bool:
        """Whether there is still a file at `url`, and `location` is not the same one."""
        if url == str(location):  # Only its signature differs.
            return False
        try:
            old = Location.of(url, self._options)
            if not (old.exists() or old.is_folder()):
                return False
        except StorageError:
            return True
        return not (old.on_disk and location.on_disk and os.path.samefile(old.path, location.path))


def check_copies(result: Comparison, filled: Collection[str | None]) -> None:
    """Stop at a copy that has records. Two empty files are alike, and do no harm."""
    for one, original in result.copies:
        if one.media or one.name in filled or str(one.location) in filled:
            raise ManifestError(
                f"{one.location} has the same content as {original}, so its records would come "
                f"twice. Pass {option('copies', 'skip')} to leave such files out, or "
                f"{option('copies', 'add')} to add their records again."
            )


def _is_file(one: Input) -> bool:
    """Whether it is all of a file, and not one source of an index."""
    return one.location is not None and one.name == one.location.identity


def _has_content(one: Input) -> bool:
    return not one.media and (_is_file(one) or one.data is STORED)


def _content_of(one: Input, *, whole: bool) -> Content:
    location = one.location
    assert location is not None
    if one.data is STORED:
        return Content(str(location), one.stamp, one.stamp)
    digest, last = xxhash.xxh3_128(str(one.size).encode()), max(0, one.size - _SAMPLE_BYTES)
    is_small = one.size <= _SAMPLES * _SAMPLE_BYTES
    try:
        if is_small:
            digest.update(location.read())
        for number in () if is_small else range(_SAMPLES):
            digest.update(location.read_range(last * number // (_SAMPLES - 1), _SAMPLE_BYTES))
    except StorageError:  # The build says what is wrong with it, unless only ranges are refused.
        return Content(str(location), _hash(f"{location} {one.stamp}"), None)
    url, sampled = str(location), digest.hexdigest()
    if is_small or not (whole and location.on_disk) or archive_suffix(location.name):
        return Content(url, sampled, sampled if is_small else None)
    with open(location.path, "rb") as file:
        return Content(url, sampled, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())


def _moved(one: Input, old: str) -> tuple[str, str]:
    """The new and the old URL of an archive, or of the folder that a loose file moved with."""
    new = str(one.location)
    if not one.media:
        return new, old
    shared = len(shared_start([new.split("/")[::-1], old.split("/")[::-1]]))
    return new.rsplit("/", shared)[0], old.rsplit("/", shared)[0]


def _media_key(one: Input) -> str:
    return _hash(f"{str(one.name).rpartition('/')[2]} {one.size}")[:16]


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))
