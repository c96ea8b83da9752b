import hashlib
import itertools
import math
import random

import pyarrow as pa
import pytest

from mlindex import ArgumentError, MlindexWarning, MultiLevelBatchSampler, build_index
from mlindex.stages.bucketing import AUTO_EDGES, parse_bucketing, stored_bucketing
from tests.builder.helpers import ids, records, write_parts


def bucketed(out, spec, values, **options):
    """Each bucket's values, in the index's order."""
    found = {}
    for record in build_index(pa.table({"v": values}), out, bucket=spec, **options):
        found.setdefault(record["__bucket__"], []).append(record["v"])
    return list(found.items())


def test_ranges_include_their_lower_edge_and_come_in_order(out):
    assert bucketed(out, "v:2,5,10.5", [11, 5, -3, 2, 4.9, 10.5, 1.9]) == [
        ("<2", [-3, 1.9]),
        ("2..5", [2, 4.9]),
        ("5..10.5", [5]),
        (">=10.5", [11, 10.5]),
    ]


def test_a_float32_on_an_edge_counts_as_on_it(out):
    assert bucketed(out, "v:0.7", pa.array([0.7], pa.float32()))[0][0] == ">=0.7"


def test_auto_has_edges_that_grow_by_a_tenth_and_names_that_never_change(out):
    assert bucketed(out, "v:auto", [-1, 0, 0.0105, 1, 2.15, 14.6, 999, 2048, 1e12]) == [
        ("<0.001", [-1, 0]),
        ("0.01..0.011", [0.0105]),
        ("1..1.1", [1]),
        ("2.15..2.37", [2.15]),
        ("13.3..14.7", [14.6]),
        ("909..1000", [999]),
        ("1960..2150", [2048]),
        (">=1000000000000", [1e12]),
    ]
    assert all(1.09 < high / low < 1.11 for low, high in itertools.pairwise(AUTO_EDGES))
    assert hashlib.sha256(repr(AUTO_EDGES).encode()).hexdigest()[:16] == "af0ac0c793a7d2cf"


def test_several_buckets_make_one_for_each_combination_in_order(out):
    rows = [("en", 9), ("de", 1), ("en", 1), ("de", 20), ("de", 2), (None, 1), ("de", None)]
    table = pa.table(dict(zip(["lang", "n"], zip(*rows, strict=True), strict=True)))
    with pytest.warns(MlindexWarning, match="2 records without a value"):
        index = build_index(table, out, bucket=["lang", "n:5,10"])
    assert list(index.sources["default"].buckets.items()) == [
        ("de/<5", 2),
        ("de/>=10", 1),
        ("de/__null__", 1),
        ("en/<5", 1),
        ("en/5..10", 1),
        ("__null__/<5", 1),
    ]
    grown = build_index([{"lang": "de", "n": 7}, {"lang": "en", "n": 0}], out, append=True)
    assert list(grown.sources["default"].buckets.items())[1::3] == [("de/5..10", 1), ("en/<5", 2)]


def test_values_with_slashes_do_not_merge_two_combinations(out):
    rows = [{"a": "x/y", "b": "z"}, {"a": "x", "b": "y/z"}, {"a": "x%2Fy", "b": "z"}]
    index = build_index(rows, out, bucket=["a", "b"])
    assert list(index.sources["default"].buckets) == ["x/y%2Fz", "x%252Fy/z", "x%2Fy/z"]


def test_an_aspect_among_several_buckets_still_gives_the_size(out):
    rows = [{"kind": "a", "width": 5, "height": 5}]
    (record,) = build_index(rows, out, bucket=["kind", "aspect:512"])
    assert (record["__bucket__"], record["image_size"]) == ("a/512x512", [512, 512])


def test_chats_stored_as_json_have_a_length(out):
    turn = {"role": "user", "content": "a, [b]"}
    rows = [{"messages": [turn, {**turn, "tool_calls": [1]}] * n} for n in (1, 2, 3)]
    index = build_index(rows, out, bucket="len(messages)", where="len(messages)>2")
    assert index.sources["default"].schema.field("messages").type == pa.json_()
    assert index.sources["default"].buckets == {"4": 1, "6": 1}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ([n / 7 for n in range(20)], "bucket='v:auto'"),
        ([n % 150 / 10 for n in range(900)], "bucket='v:auto'"),
        ([f"text {n}" for n in range(20)], r"bucket='len\(v\):auto'"),
    ],
)
def test_a_field_of_nearly_all_distinct_values_points_to_auto(out, values, advice):
    with pytest.warns(MlindexWarning, match=f"different values of v .* {advice}"):
        bucketed(out, "v", values)


def test_many_classes_with_several_records_each_get_no_warning(out):
    assert len(bucketed(out, "v", [n % 120 for n in range(360)])) == 120


def test_lengths_count_characters(out):
    assert bucketed(out, "len(v):3", ["abc", "éé"]) == [("<3", ["éé"]), (">=3", ["abc"])]


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([10, -1, 2, -20, 2], ["-20", "-1", "2", "10"]),
        ([0.5, -0.0, 0.25, 0.0, 1e30], ["0", "0.25", "0.5", "1e+30"]),
        (["s10", "s2", "", "../x"], ["", "../x", "s2", "s10"]),
        ([True, False], ["false", "true"]),
    ],
)
def test_values_name_their_buckets_in_natural_order(out, values, names):
    found = bucketed(out, "v", values)
    assert [name for name, _ in found] == names
    assert sum(len(members) for _, members in found) == len(values)


@pytest.mark.parametrize("spec", ["v", "v:1"])
def test_nulls_and_nans_go_to_a_last_bucket_with_a_warning(out, spec):
    with pytest.warns(MlindexWarning, match="2 records without a value"):
        found = bucketed(out, spec, [None, 1.0, math.nan])
    assert [(name, len(members)) for name, members in found[1:]] == [("__null__", 2)]


def test_an_image_goes_to_the_size_with_the_nearest_ratio(out):
    draw = random.Random(0).randint
    rows = [{"WIDTH": draw(50, 3000), "HEIGHT": draw(50, 3000)} for _ in range(3000)]
    index = build_index(rows, out, bucket="aspect:512")
    sizes = [tuple(map(int, name.split("x"))) for name in index.sources["default"].buckets]
    assert sizes == sorted(sizes, key=lambda size: size[1] / size[0])
    assert (sizes[0], sizes[len(sizes) // 2], sizes[-1]) == ((1024, 256), (512, 512), (256, 1024))
    assert all(h % 64 == w % 64 == 0 and 0.8 * 512**2 < h * w <= 512**2 for h, w in sizes)
    assert len(index) == len(rows)
    for record in index:
        ratio = record["WIDTH"] / record["HEIGHT"]
        errors = {(h, w): abs(math.log(ratio * h / w)) for h, w in sizes}
        assert errors[tuple(record["image_size"])] == pytest.approx(min(errors.values()))


def test_aspect_takes_an_area_limits_a_step_and_field_names(out):
    rows = [{"w": w, "h": h} for w, h in [(9, 1), (1, 9), (5, 5), (0, 5), (None, 5)]]
    with pytest.warns(MlindexWarning, match="2 records"):
        index = build_index(
            rows, out, bucket="aspect:768x512,min=320,max=960,step=32,width=w,height=h"
        )
    assert [r["image_size"] for r in index] == [[960, 320], [608, 608], [320, 960], None, None]


@pytest.mark.parametrize(
    "spec", ["aspect", "aspect:224", "aspect:8x4,width=w", "'aspect'", "'a:b':1,2.5", "len(a b):3"]
)
def test_a_stored_spec_means_the_same(spec):
    assert parse_bucketing(str(parse_bucketing(spec))) == parse_bucketing(spec)


def test_several_stored_specs_mean_the_same():
    several = parse_bucketing(["a and b", "len(it's and):auto", 'say "and" and:1', "aspect", "and"])
    assert stored_bucketing(str(several)) == several
    assert len(several.parts) == 5


def test_buckets_take_attributes_and_need_not_keep_their_field(out):
    sizes = {str(kind): {"image_size": [kind, 8]} for kind in range(4)}
    with pytest.warns(MlindexWarning, match="attributes for '3', but no such bucket"):
        index = build_index(
            records(0, 3), out, bucket="kind", columns="id", bucket_attributes=sizes
        )
    assert list(index) == [{"id": n, "image_size": [n, 8], "__bucket__": str(n)} for n in range(3)]


def test_buckets_keep_input_order_across_tasks(out, tmp_path, small_tasks):
    glob = write_parts(tmp_path / "in", records(0, 3000), [1, 500, 2000])
    assert ids(build_index(glob, out, bucket="kind")) == sorted(range(3000), key=lambda n: n % 3)


def test_an_epoch_over_small_and_large_buckets_has_each_record_once(out):
    kinds = [size for size in (1, 3, 11, 1000) for _ in range(size)]
    index = build_index(pa.table({"id": range(len(kinds)), "kind": kinds}), out, bucket="kind")
    assert index.sources["default"].buckets == {"1": 1, "3": 3, "11": 11, "1000": 1000}
    batches = list(MultiLevelBatchSampler(index, 10, endless=False))
    assert sorted(n for batch in batches for n in ids(batch)) == list(range(len(kinds)))
    assert all(len({record["kind"] for record in batch}) == 1 for batch in batches)


@pytest.mark.parametrize("cuts", [[], [2000, 4000]])
def test_too_many_buckets_are_refused_but_dropped_records_make_none(
    out, tmp_path, cuts, small_tasks
):
    glob = write_parts(tmp_path / "in", records(0, 4097), cuts)
    with pytest.raises(ArgumentError, match="more than 4,096 buckets"):
        build_index(glob, out, bucket="id")
    assert len(build_index(glob, out, bucket="id", where="id<3").sources["default"].buckets) == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "must be aspect, FIELD or"),
        ("knid", "Did you mean 'kind'"),
        ("id:", "rising numbers"),
        ("id:5,2", "rising numbers"),
        ("id:1,nan", "rising numbers"),
        ("text:1,2", r"len\(text\)"),
        ("tags", "need text, numbers"),
        ("aspect", "probe=True"),
        (["aspect", "aspect:512"], "only one aspect"),
        ([], "must be aspect"),
        ("id:automatic", "id:auto"),
        ("aspect:0", "Cannot read"),
        ("aspect:-4x-4", "Cannot read"),
        ("aspect:512,768", "Cannot read"),
        ("aspect:512,step=0", "Cannot read"),
        ("aspect:512,min=600,max=500", "Cannot read"),
        ("aspect:512,stride=8", "Cannot read"),
        ("aspect:width=id,height=kind", "'image_size' would hide the field"),
    ],
)
def test_a_bad_bucket_is_named(out, spec, message):
    with pytest.raises(ArgumentError, match=message):
        build_index([{**records(0, 1)[0], "tags": [1], "image_size": 1}], out, bucket=spec)
