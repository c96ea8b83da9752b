"""Lasting damage, and indexes that no build would write, on disk and over HTTP."""

import dataclasses
import tracemalloc

import pytest

from mlindex import CorruptIndexError, FormatVersionError, Index, MlindexError, verify_index
from mlindex.index import root as roots
from mlindex.index.node import Node, checksum, encode_branch
from mlindex.storage import Location, RetryPolicy, retry
from tests import servers
from tests.indexes import commit, edit_root, write_index


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setattr(retry, "_BRIEF_PAUSE", 1e-4)


@pytest.fixture(params=["disk", "http"])
def url(request, tmp_path):
    write_index(tmp_path, {"a": 40})
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("http").url


def top_of(tmp_path):
    return Index.open(tmp_path).root.sources[0].partitions[0].top


def replace_top(tmp_path, children, **changes):
    """Commit a top branch of `children`, with a checksum that holds."""
    index = Index.open(tmp_path)
    folder, root = index.folder, index.root
    data, (source,) = encode_branch(children), root.sources
    top = Node(b"\1" * 16, 40, checksum(data), 0, len(data), 1)._replace(**changes)
    (folder / top.path).write(data)
    partition = dataclasses.replace(source.partitions[0], top=top)
    commit(folder, [dataclasses.replace(source, partitions=(partition,))])


@pytest.mark.parametrize("size", [0, 1, 100, -1])
def test_a_truncated_root_is_refused(tmp_path, url, size):
    file = tmp_path / "index.json"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(CorruptIndexError, match=r"index\.json is damaged"):
        Index.open(url)


@pytest.mark.parametrize("size", [0, 47, -1])
def test_a_truncated_branch_is_refused(tmp_path, url, size):
    file = tmp_path / top_of(tmp_path).path
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(CorruptIndexError, match=f"{file.name} is damaged"):
        Index.open(url)[0]


class Endless(servers.FileHandler):
    """Ignores Range, and never stops sending."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        while True:
            self.wfile.write(b"[" * 65536)


def test_an_oversized_root_is_refused_in_bounded_memory(tmp_path, http):
    with open(tmp_path / "index.json", "wb") as file:
        file.truncate(1 << 36)
    with servers.http_server(tmp_path, Endless) as endless:
        for url in (tmp_path, http.url, endless.url):
            tracemalloc.start()
            try:
                with pytest.raises(MlindexError, match="larger than any mlindex root"):
                    Index.open(url)
                assert tracemalloc.get_traced_memory()[1] < 5 * roots.MAX_ROOT_BYTES
            finally:
                tracemalloc.stop()
        assert Location.of(endless.url).read_range(10**6, 2) == b"[["


def test_damage_is_not_waited_for_as_an_outage_is(tmp_path, http, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "index.json").write_bytes(b"[" * 100_000)
    folder, pauses = Location.of(http.url, policy=RetryPolicy()), []
    monkeypatch.setattr(folder.connection.closing, "wait", pauses.append)
    with pytest.raises(CorruptIndexError):
        roots.read_root(folder)
    assert 0 < sum(pauses) <= 1


@pytest.mark.parametrize(
    "change",
    [
        {"height": 1},  # Its own file, at its own height: a cycle.
        {"height": 2},
        {"rows": 41},
        {"rows": 2**64 - 1},
        {"length": 2**31},
        {"length": 2**31 - 1},
        {"offset": 2**64 - 1},
        {"offset": 2**62},
        {},  # Not an Arrow batch, though its checksum holds.
    ],
)
def test_a_branch_that_lies_is_refused(tmp_path, url, change):
    child = Node(b"\1" * 16, 40, checksum(b"x" * 48), 0, 48, 0)
    (tmp_path / child.path).write_bytes(b"x" * 48)
    replace_top(tmp_path, [child._replace(**change)])
    with pytest.raises(CorruptIndexError, match="01" * 16):
        Index.open(url)[0]
    assert not verify_index(url)


@pytest.mark.parametrize(
    "change",
    [
        {"file": "../../outside"},
        {"file": "00"},
        {"length": 2**40},
        {"height": 10**6},
        {"rows": -1},
        {"rows": True},
        {"offset": "0"},
        {"checksum": "-1"},
    ],
)
def test_a_root_that_points_outside_the_format_is_refused(tmp_path, change):
    write_index(tmp_path, {"a": 1})
    edit_root(tmp_path, lambda root: root["sources"][0]["partitions"][0]["top"].update(change))
    with pytest.raises(CorruptIndexError, match=r"malformed|limits"):
        Index.open(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda root: root.update(version=0),
        lambda root: root.update(format_version="1"),
        lambda root: root.update(sources=root["sources"] * 2),
        lambda root: root.update(sources=[None]),
        lambda root: root.update(sources={}),
        lambda root: root["sources"][0].update(schema="AAAA"),
        lambda root: root["sources"][0].update(inputs="../outside"),
        lambda root: root["sources"][0]["partitions"][0].update(run_rows=2**30),
        lambda root: root["sources"][0]["partitions"][0].update(bucket=0),
    ],
)
def test_a_malformed_root_is_refused(tmp_path, edit):
    write_index(tmp_path, {"a": 1})
    edit_root(tmp_path, edit)
    with pytest.raises(CorruptIndexError, match="malformed"):
        Index.open(tmp_path)


def test_unknown_members_are_ignored_but_a_newer_format_is_refused(tmp_path, url):
    edit_root(tmp_path, lambda root: root["sources"][0].update(later=1))
    assert len(Index.open(url)) == 40
    edit_root(tmp_path, lambda root: root.update(format_version=4))
    with pytest.raises(FormatVersionError, match="Upgrade mlindex"):
        Index.open(url)
