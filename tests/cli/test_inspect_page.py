"""`inspect --html`."""

import re
import shutil
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import build_index
from tests.cli.markup import page_of
from tests.indexes import write_huge_index, write_index

NAN, INF = float("nan"), float("inf")


def page_for(tmp_path, columns, **options):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    build_index(tmp_path / "a.parquet", tmp_path / "index", **options)
    return page_of(tmp_path, "inspect", tmp_path / "index")


def card_of(page, name):
    return next(c for c in page.all("card") if c.all("h3") and c.all("bdi")[0].text == name)


def columns_of(card):
    return [node.attributes["title"] for node in card.all("columns")[0].all("div")]


def percentiles_of(card):
    pairs = (node.text.split("%") for node in card.all("percentiles")[0].all("div"))
    return {int(percent): float(value.replace(",", "")) for percent, value in pairs}


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64()])
def test_a_column_tells_what_a_threshold_at_its_edge_would_keep(tmp_path, kind):
    scores = pa.array([n / 100 for n in range(100)] + [None] * 20 + [NAN, INF], kind)
    page = page_for(tmp_path, {"score": scores})
    card = card_of(page, "score")
    for fact in ("0 to 0.99", "mean 0.495", "20 null (16.4%)", "2 NaN or infinite"):
        assert fact in card.text
    assert "Exact: every record was read" in page.text
    assert "≈" not in page.source
    assert percentiles_of(card)[75] == 0.74
    assert "0.7 to under 0.75: 5 records. 30.0% are at least 0.7." in columns_of(card)
    assert all(": 5 records" in title for title in columns_of(card))
    kept = build_index(tmp_path / "a.parquet", tmp_path / "kept", where=["score>=0.7", "score<1"])
    assert len(kept) == 30


def test_a_few_far_values_do_not_squeeze_the_rest(tmp_path):
    card = card_of(page_for(tmp_path, {"n": [*range(1000), 10**9]}), "n")
    assert "0 to 1,000,000,000" in card.text
    assert columns_of(card)[-1] == "1,000 or more: 1 record"
    assert len(columns_of(card)) > 15


def test_every_type_and_extreme_gets_a_card(tmp_path):
    columns = {
        "far": ([-1.7e308, 1.7e308, 0.0], "-1.7e+308 to 1.7e+308"),
        "near": ([1000.001, 1000.002, 1000.003], "1,000.001 to 1,000.003"),
        "slight": ([5e-324, 0.0, 1e-323], "0 to "),
        "ids": ([2**63 - 1, 2**63 - 2, 2**63 - 3], "9,223,372,036,854,775,805 to"),
        "nan": ([NAN] * 3, "3 NaN or infinite (100.0%)"),
        "none": ([None] * 3, "3 null (100.0%)"),
        "same": ([7] * 3, "always 7"),
        "flag": ([True, False, True], "true66.7%"),
        "label": (["cat"] * 3, "cat100.0%"),
        "day": ([date(1, 1, 1), date(2020, 1, 1), None], "0001-01-01 to 2020-01-01"),
        "price": ([Decimal("1.5"), Decimal("2.5"), None], "1.5 to 2.5"),
        "blob": ([b"", b"x" * 2000, None], "0 B to 2.0 kB"),
        "len(tags)": ([[], ["a", "b"], None], "0 to 2"),
        "len(text)": (["é", "abc", ""], "0 to 3"),
        "meta.score": ([{"score": 1}, None, {"score": 5}], "1 to 5"),
    }
    stored = {re.sub(r"len\(|\)|\.score", "", name): both[0] for name, both in columns.items()}
    page = page_for(tmp_path, stored)
    for name, (_, fact) in columns.items():
        assert fact in card_of(page, name).text


def test_a_sample_of_sorted_and_bucketed_records_is_even(tmp_path):
    values = np.sort(np.random.default_rng(0).lognormal(1, 1, 20_000))
    page = page_for(tmp_path, {"d": values}, bucket="d:1,2,30", block_rows=16, shuffle=False)
    card = card_of(page, "d")
    assert "Sampled: " in page.text
    assert f"to {values[-1]:.4g} " in card.text
    assert all("≈" in title for title in columns_of(card))
    for percent, value in percentiles_of(card).items():
        assert 100 * (values < value).mean() == pytest.approx(percent, abs=0.5)


def test_what_is_read_does_not_follow_the_size(tmp_path, http):
    index = write_huge_index(tmp_path / "index", [256] * 4)
    page = page_of(tmp_path, "inspect", f"{http.url}/index")
    assert f"{len(index):,}" in page.text
    assert len(http.requests) < 300
    assert "≈ 0 to 7,167" in card_of(page, "id").text  # It has no statistics.


def test_buckets_are_folded_under_their_source_ahead_of_the_fields(tmp_path):
    write_index(tmp_path, {"a": {str(n): 1 + n % 3 for n in range(300)}, "b": 5, "empty": 0})
    page = page_of(tmp_path, "inspect", tmp_path)
    assert [heading.text for heading in page.all("h2")] == ["Sources", "Fields", "History"]
    a, b, empty = page.all("tbody")
    (details,) = a.all("details")
    assert (details.text, details.attributes, len(a.all("part"))) == ("a 300\xa0buckets", {}, 300)
    assert (b.text, empty.text[:10]) == ("b50.8%" + b.all("td")[-1].text, "empty00.0%")


def test_it_says_which_of_many_sources_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr("mlindex.cli.pages.fields._MOST_SOURCES", 2)
    write_index(tmp_path, {f"s{n}": 1 + n for n in range(30)})
    page = page_of(tmp_path, "inspect", tmp_path)
    assert len(page.all("tbody")) == 30
    assert [source.all("bdi")[0].text for source in page.all("source")] == ["s29", "s28"]
    assert "the largest 2 of 30 sources" in page.text


@pytest.mark.filterwarnings("ignore:.*has no record in")
def test_records_that_are_all_held_out_are_shown(tmp_path):
    page = page_for(tmp_path, {"part": ["val", "val"], "n": [1, 2]}, split_field="part")
    assert "1 to 2" in card_of(page, "n").text


@pytest.mark.filterwarnings("default::mlindex.MlindexWarning")
def test_a_source_that_cannot_be_read_gets_a_note(tmp_path):
    write_index(tmp_path, {"a": 9})
    shutil.rmtree(tmp_path / "leaves")
    page = page_of(tmp_path, "inspect", tmp_path)
    assert "Its records cannot be read" in page.text
    assert "leaves out the fields of source 'a'" in page.outcome.err


def test_an_index_without_records_has_a_page(tmp_path):
    write_index(tmp_path, {"a": 0})
    assert page_of(tmp_path, "inspect", tmp_path).all("figures")[0].text.startswith("0records")
