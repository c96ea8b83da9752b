import itertools
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from mlindex import Index, Source, build_index, update_index
from tests.builder.helpers import by_split, write_parts
from tests.commands import mlindex

LARGE = 16_385


def numbers(start, stop, **fields):
    return pa.table({"id": range(start, stop), **fields})


def stored(index, name=None):
    return (index.sources[name] if name else index).to_arrow(["id"])["id"].to_pylist()


def in_order(ids):
    return ids == sorted(ids)


@pytest.mark.parametrize(
    ("table", "shuffled"),
    [
        (numbers(0, LARGE - 1), False),
        (numbers(0, LARGE), True),
        (numbers(0, 5000, text=["x"] * 4900 + ["x" * 39_000] * 100), False),
        (numbers(0, 5000, text=["x"] * 4900 + ["x" * 41_000] * 100), True),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"block_rows": 4096}])
def test_a_source_is_shuffled_if_it_is_large_whatever_the_layout(out, table, shuffled, layout):
    index = build_index(table, out, **layout)
    assert sorted(stored(index)) == list(range(len(table)))
    assert in_order(stored(index)) != shuffled
    assert index.root.sources[0].is_shuffled_by_default("train") == shuffled


def test_the_default_is_the_order_of_an_explicit_shuffle_however_the_input_is_cut(tmp_path):
    glob = write_parts(tmp_path / "in", numbers(0, LARGE), [5, 9000])
    explicit = build_index(numbers(0, LARGE), tmp_path / "a", shuffle=True)
    assert build_index(glob, tmp_path / "b").fingerprint == explicit.fingerprint
    assert not explicit.root.sources[0].is_shuffled_by_default("train")


def test_size_is_judged_after_filters_and_without_held_out_records(tmp_path):
    holdout = {"holdout": {"check": 0.4}, "holdout_key": "id"}
    assert in_order(stored(build_index(numbers(0, 20_000), tmp_path / "a", where="id < 9000")))
    assert in_order(stored(build_index(numbers(0, 20_000), tmp_path / "b", **holdout)))
    index = build_index(numbers(0, 50_000), tmp_path / "c", **holdout)
    assert {name: in_order(ids) for name, ids in by_split(index).items()} == {
        "train": False,
        "check": True,
    }
    index = build_index(numbers(0, 90), tmp_path / "d", shuffle=True, **holdout)
    assert not any(map(in_order, by_split(index).values()))


@pytest.mark.parametrize(("name", "shuffled"), [("test", False), ("val2017", False), ("a", True)])
def test_a_file_that_is_named_as_held_out_keeps_its_order(out, tmp_path, name, shuffled):
    file = tmp_path / "test" / f"{name}.csv"
    file.parent.mkdir()
    file.write_text("id\n" + "".join(f"{n}\n" for n in range(LARGE)))
    summary = mlindex("build", file, "-o", out).err
    assert ("shuffled with seed 8888" if shuffled else "not shuffled") in summary
    assert in_order(stored(Index.open(out))) != shuffled


def test_an_append_is_shuffled_once_the_source_is_large(out):
    build_index(numbers(0, 100), out)
    assert in_order(stored(build_index(numbers(100, 200), out, append=True)))
    build_index(numbers(200, LARGE), out, append=True)
    ids = stored(index := build_index(numbers(LARGE, LARGE + 50), out, append=True))
    assert [in_order(part) for part in (ids[:200], ids[200:LARGE], ids[LARGE:])] == [1, 0, 0]
    assert index.root.sources[0].is_shuffled_by_default("train")


@pytest.mark.parametrize(("choice", "count"), [(False, LARGE), (True, 50)])
def test_appends_and_replacements_repeat_a_choice_and_an_overwrite_does_not(out, choice, count):
    build_index({"a": Source(numbers(0, 9), shuffle=choice)}, out)
    update_index(out, where="id > 0")
    for mode in ("append", "replace"):
        index = build_index({"a": numbers(9, 9 + count)}, out, **{mode: True})
        assert in_order(stored(index)[-count:]) != choice
    assert (
        in_order(stored(build_index({"a": numbers(1, 1 + count)}, out, overwrite=True))) == choice
    )


def test_a_source_of_an_earlier_format_goes_on_unshuffled(out):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "index", out)
    rows = [{"path": f"{n:05}.png", "extra": [n]} for n in range(LARGE)]
    index = build_index({"art": rows}, out, append=True)
    assert in_order(index.sources["art"].to_arrow(["path"])["path"].to_pylist()[-LARGE:])


def test_deriving_keeps_the_order_unless_it_is_told_or_pools_records(tmp_path):
    kinds = [n % 2 for n in range(LARGE)]
    plain = build_index(numbers(0, LARGE), tmp_path / "plain", shuffle=False)
    mixed = build_index(numbers(0, LARGE, kind=kinds), tmp_path / "mixed", bucket="kind")
    kept = build_index(mixed.url, tmp_path / "a", where="id > 0")
    assert stored(kept) == [n for n in stored(mixed) if n]
    assert kept.root.sources[0].is_shuffled_by_default("train")
    assert in_order(stored(build_index(plain.url, tmp_path / "b", where="id > 0")))
    assert not in_order(stored(build_index(plain.url, tmp_path / "c", shuffle=True)))
    pooled = stored(build_index(mixed.url, tmp_path / "d", bucket="id:99999"))
    assert {n % 2 for n in pooled[:99]} == {0, 1}
    more = build_index(numbers(LARGE, LARGE + 9), tmp_path / "more")
    assert not in_order(stored(build_index([plain.url, more.url], tmp_path / "e")))


def test_documents_that_are_packed_follow_the_same_rule(out):
    table = pa.table({"input_ids": [[n] for n in range(LARGE)]})
    assert not in_order(build_index(table, out, pack="input_ids:64")[0]["input_ids"])


def shards(size=1000, **fields):
    paths = [
        f"s{n // 999}.tar#bytes={n % 999 * (size + 512)}-{n % 999 * (size + 512) + size}"
        for n in range(LARGE)
    ]
    return numbers(0, LARGE, path=paths, archive=[path[:3] for path in paths], **fields)


def longest_run(ids):
    steps = itertools.groupby(b - a for a, b in itertools.pairwise(ids))
    runs = sorted(len(list(run)) + 1 for step, run in steps if step == 1)
    return runs[len(runs) // 2] if len(runs) > 99 else 1


@pytest.mark.parametrize(
    ("table", "options", "length"),
    [
        (shards(), {}, 16),
        (shards(500_000), {}, 4),
        (shards(label=[n * 7919 % 10 for n in range(LARGE)], lang=["en"] * LARGE), {}, 16),
        (shards(label=[n // 100 for n in range(LARGE)]), {}, 1),
        (shards(meta=[{"site": [n // 9], "n": n} for n in range(LARGE)]), {}, 1),
        (shards(100_000, kind=[n % 2 for n in range(LARGE)]), {"bucket": "kind"}, 1),
        (shards(), {"shuffle": True}, 1),
    ],
)
def test_clumps_move_if_their_media_is_contiguous_and_they_are_not_alike(
    out, table, options, length
):
    index = build_index(table, out, **options)
    assert sorted(stored(index)) == list(range(LARGE))
    assert (longest_run(stored(index)), index.root.sources[0].clumped) == (length, length > 1)
