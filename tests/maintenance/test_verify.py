import dataclasses

import pyarrow as pa
import pytest

from mlindex import CorruptIndexError, Index, MlindexError, verify_index
from mlindex.index.node import file_id
from mlindex.index.root import encode_root, inputs_path, read_root
from mlindex.maintenance import verify
from mlindex.storage import Location, RetryPolicy
from tests.indexes import commit, write_huge_index, write_index


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << position % 8
    file.write_bytes(data)


def test_a_whole_index_passes_and_every_file_is_counted(store):
    sizes = {"a": 100, "none": 0, "b": {"x": 1, "y": 30}}
    write_index(store.url, sizes, leaf_blocks=3, fanout=2, options=store.options)
    told = []
    found = verify_index(store.url, store.options, progress=told.append)
    stored = Location.of(store.url, store.options).files()
    stored = [file for file in stored if file.location.name != "index.json"]
    assert found
    assert (found.records, found.files, found.problems) == (131, len(stored), {})
    assert found.bytes == sum(told) == sum(file.size for file in stored)


def test_each_damaged_or_missing_file_is_named(tmp_path):
    write_index(tmp_path, {"a": 100}, leaf_blocks=2)
    missing, cut, longer, footer, block, *whole = files(tmp_path / "leaves")
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:400])
    longer.write_bytes(longer.read_bytes() + b"\0")
    flip(footer, -20)
    flip(block, 500)
    (tmp_path / "roots/1.json").unlink()
    found = verify_index(tmp_path)
    bad = [missing, cut, longer, footer, block, tmp_path / "roots/1.json"]
    assert whole
    assert not found
    assert set(found.problems) == {str(file.relative_to(tmp_path)) for file in bad}
    assert all(str(tmp_path / path) in problem for path, problem in found.problems.items())


def test_a_damaged_branch_does_not_hide_other_sources(tmp_path):
    index = write_index(tmp_path, {"a": 20, "b": 20})
    folder, root = index.folder, index.root
    a, b = (source.partitions[0].top for source in root.sources)
    leaf = next(node for node in verify.TreeReader(folder).walk([b], set()) if not node.height)
    flip(tmp_path / a.path, 3)
    (tmp_path / leaf.path).unlink()
    assert set(verify_index(tmp_path).problems) == {a.path, leaf.path}


def test_large_leaves_are_read_once_in_pieces(tmp_path, http, monkeypatch):
    write_index(tmp_path, {"a": 2000}, run_rows=50)
    monkeypatch.setattr(verify, "_PIECE_BYTES", 2000)
    assert verify_index(http.url)
    sent = [r.sent for r in http.requests if r.method == "GET" and r.path.startswith("leaves")]
    (leaf,) = files(tmp_path / "leaves")
    assert max(sent) < 4000
    assert 0 <= sum(sent) - leaf.stat().st_size <= 1


def test_shared_subtrees_are_checked_once(tmp_path):
    write_huge_index(tmp_path, [36, 250, 250, 63])
    found = verify_index(tmp_path)
    assert (found.ok, found.files) == (True, 6)
    assert found.records > 10**12


def test_counts_and_schemas_are_checked_where_checksums_agree(tmp_path):
    index = write_index(tmp_path, {"a": 20})
    folder, root = index.folder, index.root
    (source,) = root.sources
    (partition,) = source.partitions
    block = next(n for n in verify.TreeReader(folder).walk([partition.top], set()) if not n.height)
    for top in (partition.top._replace(rows=21), block._replace(rows=9)):
        wrong = dataclasses.replace(partition, top=top)
        commit(folder, [dataclasses.replace(source, partitions=(wrong,))])
        assert list(verify_index(tmp_path).problems) == [top.path]
    wider = source.schema.append(pa.field("more", pa.string()))
    commit(folder, [dataclasses.replace(source, schema=wider)])
    assert list(verify_index(tmp_path).problems) == [block.path]


def test_the_list_of_inputs_and_the_roots_copy_are_checked(tmp_path):
    index = write_index(tmp_path, {"a": 1})
    folder, root = index.folder, index.root
    path = inputs_path(file_id(b"[]"))
    (folder / path).write(b"[]")
    commit(folder, [dataclasses.replace(root.sources[0], inputs=file_id(b"[]"))])
    assert verify_index(tmp_path)
    (folder / path).write(b"{}")
    (folder / "roots/1.json").write(encode_root(root))
    assert list(verify_index(tmp_path).problems) == [path, "roots/1.json"]


def test_a_damaged_current_root_is_raised(tmp_path):
    write_index(tmp_path, {"a": 1})
    flip(tmp_path / "index.json", 200)
    with pytest.raises(CorruptIndexError, match=r"index\.json is damaged"):
        verify_index(tmp_path)
    assert verify_index(tmp_path, version=1)


@pytest.mark.slow
def test_flipping_any_byte_is_noticed_and_never_gives_other_data(tmp_path):
    expected = list(write_index(tmp_path, {"a": 1}))
    folder = Location.of(tmp_path, policy=RetryPolicy(retries=0))

    def outcome(action):
        try:
            return action(read_root(folder))
        except MlindexError:
            return None

    for file in files(tmp_path):
        for position in range(file.stat().st_size):
            flip(file, position)
            assert outcome(lambda root: list(Index(folder, root))) in (None, expected)
            assert not outcome(lambda root: verify.verify_root(folder, root))
            flip(file, position)
    assert verify_index(tmp_path)
