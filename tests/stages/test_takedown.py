"""`--exclude` takes documents out of packs that keep their ids."""

import pyarrow as pa
import pytest

from mlindex import build_index, update_index
from tests.commands import mlindex
from tests.stages.test_packing import documents, flat
from tests.tokenizer import as_stored, pieces_of

LISTS = documents(300)
GONE = [0, 7, 8, 150, 299]


def rows(numbers):
    lists = [LISTS[n] for n in numbers]
    labels = [[-token for token in one] for one in lists]
    return pa.table({"id": numbers, "input_ids": lists, "labels": labels})


def tokens_left(index):
    return sorted(flat(pieces_of(index)))


def all_but(gone, count=300):
    return flat(LISTS[n] for n in range(count) if n not in gone)


def test_the_other_documents_move_up_and_an_empty_pack_goes(out, tmp_path):
    given = {"id": list("abcd"), "input_ids": [[1], [2, 3], [4, 5, 6, 7, 8, 9], [10]]}
    mask = [[True] * len(one) for one in given["input_ids"]]
    build_index(pa.table({**given, "mask": mask}), out, pack="input_ids:4,pad=99,keep=id")
    (tmp_path / "gone.txt").write_text("a\nc\n")
    done = mlindex("update", out, "--exclude", f"id={tmp_path / 'gone.txt'}")
    assert "dropped 4 pieces whose id is in" in done.err
    assert as_stored(update_index(out)) == [
        {
            "input_ids": [2, 3, 99, 99],
            "mask": [True, True, False, False],
            "seq_lens": [2],
            "id": ["b"],
        },
        {"input_ids": [10, 99, 99, 99], "mask": [True, *[False] * 3], "seq_lens": [1], "id": ["d"]},
    ]


@pytest.mark.parametrize("spec", ["input_ids:16", "input_ids:64,whole"])
def test_only_the_listed_documents_go_whatever_the_tasks(out, small_tasks, spec):
    build_index(rows(range(300)), out, pack=f"{spec},keep=id", shuffle=True, block_rows=8)
    index = update_index(out, exclude={"id": GONE})
    assert tokens_left(index) == all_but(GONE)
    assert flat(pieces_of(index, "labels")) == [-token for token in flat(pieces_of(index))]
    owners = zip(pieces_of(index), flat(pack["id"] for pack in index), strict=True)
    assert all({*piece} <= {*LISTS[n]} for piece, n in owners)
    assert tokens_left(update_index(out, include={"id": [1, 2]})) == LISTS[1] + LISTS[2]
    assert mlindex("verify", out).status == 0


def test_a_document_stays_down_in_an_append_a_rebuild_and_a_derived_index(out, tmp_path):
    pack = "input_ids:16,keep=id"
    build_index(rows(range(100)), out, pack=pack)
    update_index(out, exclude={"id": [7]})
    update_index(out, exclude={"id": [8]})
    index = build_index(rows([7, 8, *range(100, 200)]), out, append=True)
    assert tokens_left(index) == all_but([7, 8], 200)
    derived = build_index(out, tmp_path / "derived", exclude={"id": [9]})
    assert tokens_left(derived) == all_but([7, 8, 9], 200)
    index = build_index({"default": rows(range(300))}, out, pack=pack, replace=True)
    assert tokens_left(index) == all_but([7, 8])
