import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

from mlindex import ArgumentError, build_index
from mlindex.index.arrays import true_flags
from mlindex.stages.where import Condition
from tests.builder.helpers import records, write_parts

BATCH = pa.record_batch(
    {
        "id": [0, 1, 2, 3],
        "width": pa.array([100, 512, 1024, None], pa.uint16()),
        "big": [2**53, 2**53 + 1, 0, 0],
        "score": pa.array([0.1, 0.5, float("nan"), None], pa.float32()),
        "price": [decimal.Decimal(text) for text in ("1.50", "2.00", "2.25", "0.00")],
        "lang": ["en", "null", "a, b in c", None],
        "safe": [True, False, True, None],
        "day": [datetime.date(2024, month, 1) for month in (1, 2, 3, 4)],
        "tags": [[], ["a"], ["a", "b"], None],
        "meta": [{"n": 1}, {"n": 2}, {"n": None}, None],
        "a<b in c": [1, 1, 2, 2],
        "nothing": [None] * 4,
    }
)


def kept(*texts):
    masks = [true_flags(Condition.parse(text).mask(BATCH)) for text in texts]
    return BATCH["id"].filter(np.all(masks, axis=0)).to_pylist()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("width>=512", [1, 2]),
        (" width > 512 ", [2]),
        ("width<512.5", [0, 1]),
        ("width<=1e3", [0, 1]),
        ("width>-1", [0, 1, 2]),
        ("width=512", [1]),
        ("width != 512", [0, 2]),
        ("width != 512 or null", [0, 2, 3]),
        ("width > 512 or null", [2, 3]),
        ("width == null", [3]),
        ("width != null", [0, 1, 2]),
        ("width in 100, 1024,null", [0, 2, 3]),
        ("width not in 100,1024", [1]),
        ("big == 9007199254740993", [1]),
        ("score == 0.1", [0]),
        ("score > 0.1", [1]),
        ("price >= 2", [1, 2]),
        ("price > 2.125", [2]),
        ("lang == en", [0]),
        ("lang == 'null'", [1]),
        ("lang == a, b in c", [2]),
        ("lang in en,'a, b in c'", [0, 2]),
        ("lang > '5'", [0, 1, 2]),
        ("lang == \"__import__('os')\"", []),
        ("safe == true", [0, 2]),
        ("safe == False", [1]),
        ("day >= 2024-03-01", [2, 3]),
        ("len(tags) > 0", [1, 2]),
        ("len(lang) <= 2", [0]),
        ("meta.n == 2", [1]),
        ("'a<b in c' == 2", [2, 3]),
        ("nothing > 1", []),
    ],
)
def test_a_condition_keeps_the_records_that_meet_it(text, rows):
    assert kept(text) == rows
    assert Condition.parse(str(Condition.parse(text))) == Condition.parse(text)


def test_all_conditions_must_hold():
    assert kept("width>100", "safe==true") == [2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("width", "Expected FIELD OP VALUE"),
        (">5", "Expected FIELD OP VALUE"),
        ("width>=", "Cannot read"),
        ("width=>5", "Cannot read the value"),
        ("lang==en and width>5", "one condition at a time"),
        ("lang==en or de", "one condition at a time"),
        ("lang in (en,de)", "in a,b"),
        ("lang in en,,de", "Cannot read the value"),
        ("widht>5", "Did you mean 'width'"),
        ("meta.m>5", "Known: 'n'"),
        ("width>wide", "cannot be compared with 'wide'"),
        ("width<null", "null can only follow"),
        ("tags==a", "cannot be compared"),
        ("len(width)>1", "needs text or lists"),
        ("lang>=512", "types=.'lang': 'float'"),
    ],
)
def test_a_doubtful_condition_is_refused(text, message):
    with pytest.raises(ArgumentError, match=message):
        kept(text)


def test_filtered_records_keep_their_order_and_are_counted(out, tmp_path, small_tasks, capsys):
    glob = write_parts(tmp_path / "in", records(0, 2000), [300, 600, 1500])
    index = build_index(glob, out, where=["id>=700", "kind!=1"], columns="text", progress=True)
    assert list(index) == [{"text": f"record {n}"} for n in range(700, 2000) if n % 3 != 1]
    summary = capsys.readouterr().err
    assert "dropped 700 records, keeping those where id >= 700" in summary
    assert "dropped 667 records, keeping those where kind != 1" in summary
    assert "dropped 1,134 records in all" in summary
