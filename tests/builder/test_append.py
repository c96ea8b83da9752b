import json
import re

import pytest

from mlindex import (
    ArgumentError,
    CorruptIndexError,
    Index,
    ManifestError,
    Source,
    build_index,
    verify_index,
)
from tests.builder.helpers import files, ids, records, write_parts


def test_a_grown_glob_adds_only_its_new_files_and_rewrites_no_leaf(out, tmp_path):
    glob = write_parts(tmp_path / "in", records(0, 100), [40])
    old = build_index(glob, out, block_rows=8, fanout=2)
    before = files(out, "leaves/*")
    write_parts(tmp_path / "in", records(100, 150), [10])
    new = build_index(glob, out, append=True)
    assert (list(old), list(new)) == (records(0, 100), records(0, 150))
    assert before.items() < files(out, "leaves/*").items()
    assert "00000.parquet" not in (out / "index.json").read_text()
    assert verify_index(out)


@pytest.mark.parametrize(
    "shaping", [{}, {"bucket": "id:20,40", "where": "kind>0", "columns": "id"}]
)
def test_appends_inherit_shaping_and_end_as_one_build_would(out, tmp_path, shaping):
    build_index(records(30, 50), out, **shaping)
    build_index(records(0, 25), out, append=True)
    grown = build_index(records(50, 60), out, append=True, **shaping)
    rows = records(30, 50) + records(0, 25) + records(50, 60)
    whole = build_index(rows, tmp_path / "whole", **shaping)
    assert list(grown) == list(whole)
    assert grown.fingerprint == whole.fingerprint


def test_an_append_with_nothing_new_changes_nothing(out, tmp_path):
    glob = write_parts(tmp_path / "in", records(0, 10))
    assert build_index(glob, out, append=True).version == 1
    before = files(out)
    assert build_index(glob, out, append=True).version == 1
    assert files(out) == before


def test_only_an_overwrite_moves_the_base_version(out):
    steps = [("a", "append"), ("b", "append"), ("a", "append"), ("c", "overwrite"), ("a", "append")]
    built = [build_index({name: records(0, 2)}, out, **{mode: True}) for name, mode in steps]
    assert [index.root.base_version for index in built] == [1, 1, 1, 4, 4]
    assert ["".join(index.sources) for index in built] == ["a", "ab", "ab", "c", "ca"]
    assert [len(Index.open(out, version=n)) for n in range(1, 6)] == [2, 4, 6, 2, 4]


def test_a_shuffled_append_leaves_old_rows_in_place(out):
    old = ids(build_index(records(0, 50), out, shuffle=True))
    new = ids(build_index(records(50, 100), out, shuffle=True, append=True))
    assert new[:50] == old
    assert sorted(new[50:]) == list(range(50, 100)) != new[50:]
    assert [n - 50 for n in new[50:]] != old


def test_a_changed_file_is_refused_by_name(out, tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text('{"id": 1}\n')
    build_index(file, out)
    file.write_text('{"id": 1}\n{"id": 2}\n')
    with pytest.raises(ManifestError, match=re.escape(f"{file} has changed")):
        build_index(file, out, append=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "id>1"}, "where='id > 0', but this append has where='id > 1'"),
        ({"bucket": "id"}, "bucket='kind', but this append has bucket='id'"),
        ({"columns": "id"}, "no `columns`, but this append has columns='id'"),
        ({"attributes": {"set": "test"}}, "'set' is \"train\""),
        ({"attributes": {"other": 1}}, "'other' is not set"),
        ({"bucket_attributes": {"1": {"size": 1}}}, "'size' is not set"),
    ],
)
def test_an_append_cannot_change_what_a_source_means(out, options, message):
    build_index(records(0, 9), out, where="id>0", bucket="kind", attributes={"set": "train"})
    with pytest.raises(ArgumentError, match=message):
        build_index(Source(records(9, 12), **options), out, append=True)
    assert Index.open(out).version == 1


def test_rows_that_do_not_fit_the_sources_fields_are_refused(out):
    build_index(records(0, 3), out)
    with pytest.raises(ManifestError, match="extra"):
        build_index([{**records(3, 4)[0], "extra": 1}], out, append=True)


def test_a_damaged_list_of_inputs_is_not_trusted(out, tmp_path):
    glob = write_parts(tmp_path / "in", records(0, 10))
    build_index(glob, out)
    (ledger,) = (out / "ledgers").iterdir()
    ledger.write_text(json.dumps({**json.loads(ledger.read_text()), "files": {}}))
    with pytest.raises(CorruptIndexError, match=ledger.name):
        build_index(glob, out, append=True)
