"""The files that a source has read, by name and by content, so that none is read twice.

A file whose name is known is not opened. Any other is compared by a digest, since it may be a known
one that was moved, linked to or signed anew.
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import xxhash

from mlindex.builder.source import Given
from mlindex.errors import ManifestError, StorageError
from mlindex.inputs import Input
from mlindex.inputs.base.input import archive_suffix
from mlindex.stages.keys import read_keys, write_keys
from mlindex.stages.options import shared_start
from mlindex.stages.reading import StoredSource
from mlindex.storage import Location, Pool
from mlindex.wording import counted, option

Moves = Mapping[str, Sequence[str]]  # The URLs that a file or a folder had, by the one that it has.

_DAMAGED = "damaged:"  # Goes before the name of an input that was left out whole.
_MOST_WHOLE_BYTES = 4 << 30  # More than this would keep one process reading while a cluster waits.
_SMALL_BYTES = 256 << 10  # So much costs less than a second request.
_END_BYTES = 32 << 10


class Content(NamedTuple):
    """A manifest or an archive at `url`. A manifest on a disk is digested `whole` as well.

    It `is_idle` if no record came from it: it is empty, or an append skipped it for its twin.
    """

    url: str
    sampled: str
    whole: str | None
    is_idle: bool = False

    def equals(self, other: "Content") -> bool:
        wholes_agree = self.whole == other.whole or None in (self.whole, other.whole)
        return self.sampled == other.sampled and wholes_agree


class StoredFiles(NamedTuple):
    """The IDs of the files in INDEX/keys/ that hold `KnownFiles`, which are read only if needed."""

    files: str
    contents: str | None
    roots: Sequence[str]


@dataclass(frozen=True)
class KnownFiles:
    """Inputs go by the hashes of their names, since a name may be a key that was removed.

    Attributes:
        stamps: The hash of each input's stamp.
        files: The content of each manifest and archive.
        media: The hash of each loose file's last name and size.
        partial: Whether some file was read by a release that kept no digests.
        roots: The folders whose loose media was read.
    """

    stamps: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Content] = field(default_factory=dict)
    media: frozenset[str] = frozenset()
    partial: bool = False
    roots: tuple[str, ...] = ()

    @classmethod
    def of_names(cls, stamps: Mapping[str, str]) -> "KnownFiles":
        return cls({_hash(name): _hash(stamp) for name, stamp in stamps.items()}, partial=True)

    @classmethod
    def of_stored(cls, source: StoredSource) -> "KnownFiles":
        """What a build knows once it has read `source`."""
        one = source.input
        return cls({_key(one): _hash(one.stamp)}, {_key(one): _content_of(one)})

    @classmethod
    def read(cls, index: Location, stored: StoredFiles) -> "KnownFiles":
        text, known = read_keys(index, stored.files).hex(), cls(partial=True)
        if stored.contents:
            known = msgspec.json.decode(read_keys(index, stored.contents), type=cls)
        stamps = {text[at : at + 32]: text[at + 32 : at + 64] for at in range(0, len(text), 64)}
        return replace(known, stamps=stamps, roots=tuple(stored.roots))

    def store(self, index: Location) -> StoredFiles:
        stamps = "".join(sorted(name + stamp for name, stamp in self.stamps.items()))
        contents = {"files": self.files, "media": self.media, "partial": self.partial}
        return StoredFiles(
            write_keys(index, bytes.fromhex(stamps)),
            write_keys(index, msgspec.json.encode(contents, order="sorted")),
            self.roots,
        )

    def __or__(self, other: "KnownFiles") -> "KnownFiles":
        return KnownFiles(
            {**self.stamps, **other.stamps},
            {**self.files, **other.files},
            self.media | other.media,
            self.partial or other.partial,
            tuple(dict.fromkeys([*self.roots, *other.roots])),
        )

    def shared_with(self, other: "KnownFiles") -> str | None:
        """A file that both have read, under any names, if there is one."""
        ours = {one.sampled: one for one in self.files.values() if not one.is_idle}
        for one in other.files.values():
            if ours.get(one.sampled) and one.equals(ours[one.sampled]):
                return one.url
        undigested = self.stamps.keys() - (self.files.keys() & other.files.keys())
        is_shared = any(self.stamps[name] == other.stamps.get(name) for name in undigested)
        return "some of the same files" if is_shared else None

    def has(self, one: Input) -> bool:
        return self._stamp_of(one) is not None

    def has_changed(self, one: Input) -> bool:
        # A store may have given no time or ETag then, and so only the size.
        return self._stamp_of(one) not in (None, _hash(one.stamp), _hash(f"{one.size}:None"))

    def _stamp_of(self, one: Input) -> str | None:
        if one.name is None:
            return None
        stamp = self.stamps.get(_key(one))
        if stamp is None and self.partial and one.location and _is_file(one):
            return self.stamps.get(_hash(one.location.former_identity))
        return stamp


class _Twin(NamedTuple):
    """The file that an input seems to be."""

    url: str
    is_copy: bool


class NewInputs:
    """The inputs that were `found` for `given`, compared with those that its source read `before`.

    Attributes:
        new: The inputs to read. Data in memory is always new.
        known: Those to skip, as an append's source has them, or as they are copies.
        moved: For a source that is built again, the URLs that its inputs had before.
        rereads: Whether such a source has any input that it had before.
        kept: What the source goes on knowing, with the folder of the new loose media.
    """

    def __init__(
        self, given: Given, found: Sequence[Input], before: KnownFiles, appends: bool
    ) -> None:
        self._given, self._before = given, before
        self.kept = kept = before if appends else KnownFiles(roots=before.roots)
        root = _media_root(given.inputs, found)
        if root is not None and not any(f"{root}/".startswith(f"{old}/") for old in kept.roots):
            self.kept = replace(kept, roots=(*kept.roots, root))

        self.known, self._still_damaged, unnamed = list[Input](), list[Input](), list[Input]()
        for one in found:
            if kept.has(one):
                self.known.append(one)
            elif one.name and kept.stamps.get(_hash(_DAMAGED + one.name)) == _hash(one.stamp):
                self._still_damaged.append(one)
            else:
                unnamed.append(one)
        stale = (one for one in self.known if kept.has_changed(one) or _key(one) not in kept.files)
        self._digest([*unnamed, *stale])
        self._check_unchanged()

        # Known files that had no digest until now count too.
        late = (n for n in self._contents if n in before.stamps and n not in before.files)
        self._olds = defaultdict[str, list[Content]](list)
        for content in (*before.files.values(), *map(self._contents.__getitem__, late)):
            self._olds[content.sampled].append(content)
        self.new, self._copies = list[Input](), list[tuple[Input, str]]()
        self._sort(unnamed, self._twins(unnamed, found) if appends else [None] * len(unnamed))
        self.moved = {} if appends else self._moves(found)
        self.rereads = bool(self.moved) or any(map(before.has, found))

    def notes(self) -> Iterator[str]:
        if self.known:
            yield f"skipped {counted(len(self.known), 'file')} that it already has"
        if damaged := self._still_damaged:
            count = counted(len(damaged), "damaged archive")
            yield f"left out {count} that had not changed, such as {damaged[0].location}"

    def check_copies(self, filled: Collection[str | None]) -> None:
        """Stop at a copy that has records. Two empty files are alike, and do no harm."""

        def has_records(one: Input) -> bool:
            return bool(one.media) or one.name in filled or str(one.location) in filled

        for one in () if None in filled else self.new:  # SCEPTER's lists are not told apart.
            if not has_records(one) and (own := self._contents.get(_key(one))):
                self._contents[_key(one)] = own._replace(is_idle=True)
        for one, original in self._copies:
            if has_records(one):
                raise ManifestError(
                    f"{one.location} has the same content as {original}, so its records would come "
                    f"twice. Pass {option('copies', 'skip')} to leave such files out, or "
                    f"{option('copies', 'add')} to add their records again."
                )

    def known_afterwards(self, damaged: Collection[str | None]) -> KnownFiles:
        """For the new ledger. The inputs named in `damaged` gave no records."""
        self._await_digests(self._wholes)
        whole = [one for one in (*self.known, *self.new) if one.name and one.name not in damaged]
        stamps = {_key(one): _hash(one.stamp) for one in whole}
        files = {name: content for name, content in self._contents.items() if name in stamps}
        media = frozenset(_media_key(one) for one in whole if one.media)
        is_partial = self.kept.partial and not self.kept.stamps.keys() <= stamps.keys()
        for one in (one for one in self.new if one.name and one.name in damaged):
            stamps[_hash(f"{_DAMAGED}{one.name}")] = _hash(one.stamp)
        return replace(self.kept | KnownFiles(stamps, files, media), partial=is_partial)

    def _digest(self, inputs: Sequence[Input]) -> None:
        """Sample the inputs. The whole digests of manifests on a disk go on beside the build."""
        wanted = {_key(one): one for one in inputs if _has_content(one)}
        with Pool(16) as pool:
            contents = dict(zip(wanted, pool.in_order(_content_of, wanted.values()), strict=True))
        self._contents, self._wholes, pool = contents, dict[str, Future[str | None]](), Pool(4)
        if sum(one.size for one in wanted.values()) <= _MOST_WHOLE_BYTES:
            for name, one in wanted.items():
                file = None if contents[name].whole else one.location
                if file and file.on_disk and not archive_suffix(file.name):
                    self._wholes[name] = pool.submit(_whole_digest, file.path)
        pool.shutdown(cancel_futures=False)
        # Only files whose samples are alike need them now.
        alike = Counter(one.sampled for one in (*self._before.files.values(), *contents.values()))
        self._await_digests(name for name in self._wholes if alike[contents[name].sampled] > 1)

    def _await_digests(self, names: Iterable[str]) -> None:
        for name in names:
            self._contents[name] = self._contents[name]._replace(whole=self._wholes[name].result())

    def _check_unchanged(self) -> None:
        """A file that was only touched, or copied back, has the same content."""
        changed = []
        for one in filter(self.kept.has_changed, self.known):
            old, now = self.kept.files.get(_key(one)), self._contents.get(_key(one))
            if not (old and now and old.whole and old.whole == now.whole):
                changed.append(one.name)
        if changed:
            more = f" (and {len(changed) - 1:,} more)" if len(changed) > 1 else ""
            raise ManifestError(
                f"{changed[0]}{more} has changed since it was indexed. Put new records in a new "
                f"file, or build the source again with {option('replace', True)}."
            )

    def _sort(self, unnamed: Sequence[Input], twins: Sequence[_Twin | None]) -> None:
        """Take each input for new or known, by its twin among the old files or the new ones."""
        copies, earlier = self._given.copies, defaultdict[str, list[Content]](list)
        for one, twin in zip(unnamed, twins, strict=True):
            own = self._contents.get(_key(one))
            if own and not twin:
                original = next(filter(own.equals, earlier[own.sampled]), None)
                twin = _Twin(original.url, is_copy=True) if original else None
                earlier[own.sampled].append(own)
            if twin and (not twin.is_copy or copies == "skip"):
                self.known.append(one)
                if own:
                    self._contents[_key(one)] = own._replace(is_idle=True)
                continue
            self.new.append(one)
            if twin and copies is None:
                self._copies.append((one, twin.url))

    def _twins(self, unnamed: Sequence[Input], found: Sequence[Input]) -> list[_Twin | None]:
        """For each input whose name is unknown, the old file that it is, or is a copy of."""
        before, lost_stamps = self._before, set[str]()
        if before.partial:  # A file that has moved and has no digest is known only by its stamp.
            present = {*before.files, *map(_key, found)}
            lost_stamps = {stamp for name, stamp in before.stamps.items() if name not in present}

        def twin_of(one: Input) -> _Twin | None:
            if one.media:
                twin = next(self._media_twins(one), None)
            else:
                twins = (_Twin(old.url, self._is_another(one, old.url)) for old in self._alike(one))
                twin = max(twins, key=lambda found: found.is_copy, default=None)
            if twin is None and one.location and _hash(one.stamp) in lost_stamps:
                return _Twin("a file that had another name", is_copy=True)
            return twin

        with Pool(16) as pool:
            return list(pool.in_order(twin_of, unnamed))

    def _moves(self, found: Sequence[Input]) -> Moves:
        """The other URLs by which the old records know the archives and media that are `found`."""

        def former_urls(one: Input) -> list[str]:
            if one.media:
                return [twin.url for twin in self._media_twins(one)]
            olds = (old.url for old in self._alike(one) if not old.is_idle)
            return [url for url in olds if url != str(one.location)]

        moves: dict[str, dict[str, None]] = defaultdict(dict)  # Each has the oldest URL first.
        files = found if self._before.stamps else ()
        with Pool(16) as pool:
            for one, urls in zip(files, pool.in_order(former_urls, files), strict=True):
                for new, old in (_moved(one, url) for url in urls):
                    moves[new][old] = None
        return {new: list(olds) for new, olds in moves.items()}

    def _alike(self, one: Input) -> list[Content]:
        own = self._contents.get(_key(one))
        return list(filter(own.equals, self._olds.get(own.sampled, ()))) if own else []

    def _media_twins(self, one: Input) -> Iterator[_Twin]:
        """A loose file is not read for a digest. It is known by its path below a root."""
        if one.location is None or _media_key(one) not in self._before.media:
            return
        parts = str(one.name).split("/")
        for root in self._before.roots:
            for url in ("/".join([root, *parts[at:]]) for at in range(1, len(parts))):
                if url == one.name or (stamp := self._before.stamps.get(_hash(url))) is None:
                    continue
                if not self._is_another(one, url):
                    yield _Twin(url, is_copy=stamp != _hash(one.stamp))
                elif Location.of(url, self._given.storage_options).read() == one.location.read():
                    yield _Twin(url, is_copy=True)

    def _is_another(self, one: Input, url: str) -> bool:
        """Whether there is still a file at `url`, and `one` is not the same one."""
        new = one.location
        if new is None or url == str(new):  # Only its signature differs.
            return False
        try:
            old = Location.of(url, self._given.storage_options)
            if not (old.exists() or old.is_folder()):
                return False
        except StorageError:
            return True
        return not (old.on_disk and new.on_disk and os.path.samefile(old.path, new.path))


def _is_file(one: Input) -> bool:
    """Whether it is all of a file, and not one source of an index."""
    return one.location is not None and one.name == one.location.identity


def _has_content(one: Input) -> bool:
    return isinstance(one.data, StoredSource) or (_is_file(one) and not one.media)


def _content_of(one: Input) -> Content:
    """The sample is the size and both ends, as shards of one size may be alike at either."""
    location, url = one.location, str(one.location)
    assert location is not None
    if isinstance(one.data, StoredSource):  # Its stamp is a digest already.
        return Content(url, one.stamp, one.stamp)
    digest = xxhash.xxh3_128(str(one.size).encode())
    try:
        if one.size <= _SMALL_BYTES:
            digest.update(location.read())
            return Content(url, digest.hexdigest(), digest.hexdigest())
        for start in (0, one.size - _END_BYTES):
            digest.update(location.read_range(start, _END_BYTES))
    except StorageError:  # The build says what is wrong with it, unless only ranges are refused.
        return Content(url, _hash(f"{location} {one.stamp}"), None)
    return Content(url, digest.hexdigest(), None)


def _whole_digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:  # The build says what is wrong with it.
        return None


def _media_root(given: Any, found: Sequence[Input]) -> str | None:
    """The folder that the user named, below which all the loose media lies."""
    folders = {str(one.name).rpartition("/")[0] for one in found if one.media}
    if not folders:
        return None
    first = given[0] if isinstance(given, list | tuple) else given
    if isinstance(first, str | os.PathLike):
        folders.add(re.sub(r"/[^/]*[*?[{].*", "", str(Location.of(first))))
    return "/".join(shared_start([folder.rstrip("/").split("/") for folder in folders]))


def _moved(one: Input, old: str) -> tuple[str, str]:
    """The new and the old URL of an archive, or of the folder that a loose file moved with."""
    new = str(one.location)
    if not one.media:
        return new, old
    shared = len(shared_start([new.split("/")[::-1], old.split("/")[::-1]]))
    return new.rsplit("/", shared)[0], old.rsplit("/", shared)[0]


def _media_key(one: Input) -> str:
    return _hash(f"{str(one.name).rpartition('/')[2]} {one.size}")[:16]


def _key(one: Input) -> str:
    return _hash(str(one.name))


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))
