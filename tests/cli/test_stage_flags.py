import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import Index
from tests.commands import mlindex
from tests.servers import http_server

pytestmark = pytest.mark.filterwarnings("default::mlindex.MlindexWarning")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coco = {
        "licenses": [{"id": 1, "name": "CC"}],
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "annotations": [
            {"id": 7, "image_id": 2, "caption": "a fox"},
            {"id": 8, "image_id": 1, "caption": "an owl"},
            {"id": 9, "image_id": 2, "caption": "a red fox"},
        ],
    }
    Path("coco.json").write_text(json.dumps(coco))
    web = pa.table({"URL": ["https://x/c.jpg", "https://x/d.jpg"], "TEXT": ["an elk", None]})
    pq.write_table(web, "web.parquet")
    Path("a.csv").write_text("id,lang\n" + "".join(f"{n},{'en' * (n % 2)}de\n" for n in range(60)))


def build(line, *more):
    return mlindex("build", "-o", "index", *line.split(), *more)


def test_coco_and_a_parquet_file_become_sources_with_the_same_fields_in_one_command():
    outcome = build(
        """--columns path,caption
        --source coco=coco.json --records annotations
            --join coco.json --records images --on image_id=id
            --compute path='train2017/'||file_name
        --source web=web.parquet --rename URL=path --rename TEXT=caption"""
    )
    assert outcome.status == 0, outcome.err
    index = Index.open("index")
    assert index.sources["coco"].schema == index.sources["web"].schema
    assert [tuple(record.values()) for record in index] == [
        ("train2017/b.jpg", "a fox"),
        ("train2017/a.jpg", "an owl"),
        ("train2017/b.jpg", "a red fox"),
        ("https://x/c.jpg", "an elk"),
        ("https://x/d.jpg", None),
    ]
    assert "fields: path (string), caption (string, 1 null)" in outcome.err
    assert index.root.sources[0].recipe == (
        "build coco.json",
        "--records annotations",
        "--join coco.json --records images --on image_id=id",
        "--compute \"path='train2017/'||file_name\"",
        "--columns path,caption",
    )


def test_the_summary_shows_which_source_a_flag_went_to():
    lines = build("--source a=a.csv --source b=a.csv --where id<5").err.splitlines()
    assert [line for line in lines if "stages:" in line or line[1] == ":"] == [
        "a: 60 records from 1 file (418 B)",
        "  stages: none",
        "b: 5 records from 1 file (418 B)",
        "  stages: --where 'id < 5'",
    ]


def test_flags_may_be_repeated():
    Path("x.txt").write_text("0\n")
    Path("y.txt").write_text("1\n")
    line = """a.csv --exclude id=x.txt --exclude id=y.txt --holdout val=0.2,test=0.2
        --holdout dev=0.2 --holdout-key id --source-by lang --bucket id:30 --bucket lang"""
    assert "4 splits: train" in build(line).err
    assert sum(Index.open("index").splits.values()) == 58
    assert mlindex("build", "index", "-o", "part", "--select", "de", "--select", "ende").status == 0
    assert Index.open("part").fingerprint == Index.open("index").fingerprint


def test_an_attribute_may_name_a_source_of_the_index_that_is_derived_from():
    build("--source a=a.csv --source b=a.csv --attr a.n=1 --attr b.n=2")
    mlindex("build", "index", "--source", "c=a.csv", "-o", "new", "--attr=b.n=3", "--attr=c.n=4")
    sources = Index.open("new").sources
    assert {name: one[0]["n"] for name, one in sources.items()} == {"a": 1, "b": 3, "c": 4}


def test_control_characters_do_not_reach_the_terminal():
    Path("b\x1b[2J.jsonl").write_text(json.dumps({"a\x1b]0;x\x07\nBuilt": 1, "k": "\x9b"}) + "\n")
    outcome = build("--bucket k --where k!=\x1b", "b\x1b[2J.jsonl")
    assert outcome.status == 0
    assert all(line.isprintable() for line in outcome.err.split("\n"))
    assert "a\\x1b]0;x\\x07\\nBuilt (int64)" in outcome.err


def test_a_recipe_holds_no_credentials(tmp_path):
    with http_server(tmp_path) as server:
        url = f"{server.url}/a.csv?token=hush"
        assert build(f"{url} --join {url} --on id").status == 0
    assert "hush" not in "".join(file.read_text() for file in Path("index").rglob("*.json"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.csv --join a.csv", "--join needs --on"),
        ("a.csv --on id --join a.csv", "--on must follow"),
        ("a.csv --join a.csv --where id>1 --on id", "--join cannot have --where"),
        ("coco.json --records images --join a.csv --on id --records x", "between --join and --on"),
        ("a.csv --rename id=a --rename id=b", "--rename has 'id' twice"),
        ("a.csv --holdout 0.1", "expected NAME=VALUE"),
        ("a.csv --append --replace", "not allowed with"),
    ],
)
def test_a_usage_error_exits_with_2(line, message):
    outcome = build(line)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_a_file_in_a_condition_points_to_the_flag_that_works():
    Path("takedown").write_text("3\n")
    outcome = build("a.csv --where", "id not in @takedown")
    assert "Use --exclude id=takedown," in outcome.err
    assert "dropped 1 record whose id is in takedown" in build("a.csv --exclude id=takedown").err
