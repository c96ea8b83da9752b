"""A build that skims its text must end exactly as one that surveys all of it."""

import gzip
import json
import re
import shutil
import warnings

import pyarrow as pa
import pytest

from mlindex import Index, ManifestError, MlindexError, Source, build_index, verify_index
from mlindex.builder import tasks
from mlindex.builder.commit import Transaction
from mlindex.builder.leaves import WriteLeaves
from mlindex.builder.sources.building import SourceBuild
from mlindex.manifests import scan
from mlindex.manifests.delimited.parser import Delimited
from mlindex.manifests.readers import lines
from mlindex.manifests.readers.json_lines import JsonLines
from tests.builder.helpers import files

ROWS = 4000
LATE = 3000  # Past what detection looks at, and in neither a span's head nor the last block.
HEADER = "path,width,score,flag,spare,caption"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Gives a file of 200 kB three spans of several blocks, and a task for each span."""
    monkeypatch.setattr(lines, "BLOCK_BYTES", 16 << 10)
    monkeypatch.setattr(lines, "_ARROW_BYTES", 24 << 10)
    monkeypatch.setitem(scan.__kwdefaults__, "piece_bytes", 80 << 10)
    monkeypatch.setattr(tasks, "TASK_BYTES", 64 << 10)


@pytest.fixture
def seen(monkeypatch):
    """Notes "skimmed" when unseen text is read, and "again" when a build starts anew."""
    events = set()

    def noting(owner, name, event):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.add(event) or original(*args))

    noting(Delimited, "read_unseen", "skimmed")
    noting(JsonLines, "read_unseen", "skimmed")
    noting(tasks.Journal, "abandon", "again")
    return events


def csv_lines(caption="a cat {n}"):
    rows = (f"img/{n}.jpg,{n % 900},0.{n}5,true,,{caption.format(n=n)}" for n in range(ROWS))
    return [HEADER, *rows]


def json_lines():
    records = ({"id": n, "text": f"cat {n}", "box": {"x": n}, "tags": []} for n in range(ROWS))
    return [json.dumps(record) for record in records]


def write(path, rows, late=None, *, end="\n", start=""):
    rows = rows if late is None else [*rows[:LATE], late, *rows[LATE:]]
    data = (start + end.join(rows) + end).encode(errors="surrogateescape")
    path.write_bytes(gzip.compress(data, 0) if path.suffix == ".gz" else data)
    return path


@pytest.fixture
def compare(out, tmp_path, capsys, monkeypatch):
    """Builds with and without guessing, checks that all is the same, and returns that outcome."""

    def outcome(sources, options):
        if (tmp_path / "old").exists():
            shutil.copytree(tmp_path / "old", out)
        error = index = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                index = build_index(sources, out, progress=True, **options)
            except MlindexError as raised:
                error = repr(raised)
        said = [capsys.readouterr().err, *(str(warning.message) for warning in caught)]
        stored = {
            re.sub(r"-\w{8}\.jsonl", "", name): b""
            if "roots" in name
            else (out / name).read_bytes()
            for name in files(out).keys() - {"index.json"}
        }
        found = {
            "error": error,
            "said": re.sub(r"Took .*|-\w{8}\.jsonl", "", "\n".join(said)),
            "files": stored,
            "folder": out.exists(),
            "fingerprint": index and index.fingerprint,
            "rows": index and len(index),
            "fields": index and str(index.root.sources[0].schema),
        }
        shutil.rmtree(out, ignore_errors=True)
        return found

    def both(sources, **options):
        skimmed = outcome(sources, options)
        with monkeypatch.context() as patch:
            patch.setattr(SourceBuild, "repeatable", False)
            assert skimmed == outcome(sources, options)
        return skimmed

    return both


@pytest.mark.parametrize(
    ("name", "rows", "style"),
    [
        ("plain.csv", csv_lines(), {}),
        ("windows.csv", csv_lines('"a cat, {n}"'), {"end": "\r\n", "start": "\ufeff"}),
        ("habit.csv", csv_lines('"a cat {n}"'), {}),
        ("doubled.csv", csv_lines('"a ""cat"" {n}"'), {}),
        ("packed.csv.gz", csv_lines(), {}),
        ("scepter.txt", [row.replace(",", "#;#") for row in csv_lines()], {}),
        ("plain.jsonl", json_lines(), {}),
        ("windows.jsonl", json_lines(), {"end": "\r\n", "start": "\ufeff"}),
        ("packed.jsonl.gz", json_lines(), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_clean_text_is_parsed_once_into_the_same_index(tmp_path, compare, seen, name, rows, style):
    assert compare(write(tmp_path / name, rows, **style))["rows"] == ROWS
    assert seen == {"skimmed"}


@pytest.mark.parametrize(
    ("rows", "late"),
    [
        (csv_lines(), "x.jpg,,,,,"),
        (csv_lines(), "x.jpg,9007199254740993,inf,False,,12"),
        (csv_lines('"a cat, {n}"'), '"x.jpg","7",1,true,"","say ""cheese"""'),
        (json_lines(), '{"text": null, "id": null}'),
    ],
)
def test_late_values_that_fit_the_head_need_no_second_attempt(tmp_path, compare, seen, rows, late):
    name = "a.csv" if rows[0] == HEADER else "a.jsonl"
    assert compare(write(tmp_path / name, rows, late))["rows"] == ROWS + 1
    assert seen == {"skimmed"}


LATE_IN_CSV = {
    "a decimal": "x.jpg,1.5,0.5,true,,cat",
    "thousands": "x.jpg,1.024,0.5,true,,cat",
    "text among numbers": "x.jpg,wide,0.5,true,,cat",
    "a leading zero": "x.jpg,007,0.5,true,,cat",
    "a number too long for a float": "x.jpg,7,9007199254740993,true,,cat",
    "no longer a flag": "x.jpg,7,0.5,1,,cat",
    "a first value": "x.jpg,7,0.5,true,3,cat",
    "a first quote": 'x.jpg,7,0.5,true,,"cat"',
    "a quoted line break": 'x.jpg,7,0.5,true,,"a\ncat"',
    "rows within quotes": 'x.jpg,7,0.5,true,,"a\ny.jpg,7,0.5,true,,cat"',
    "an open quote": 'x.jpg,7,0.5,true,,"a cat',
    "a lone CR": "x.jpg,7,0.5,true,,a\rcat",
    "a blank line": "",
    "bare delimiters": ",,,,,",
    "the header again": HEADER,
    "a short row": "x.jpg,7",
    "a long row": "x.jpg,7,0.5,true,,a,cat",
    "totals": "Total,7,0.5,true,,",
    "not UTF-8": "x.jpg,7,0.5,true,,caf\udce9",
}
LATE_IN_JSON = {
    "a decimal": '{"id": 1.5}',
    "text among numbers": '{"id": "seven"}',
    "a number among text": '{"text": 7}',
    "a long number": '{"id": 9007199254740993}',
    "a new key": '{"id": 7, "new": true}',
    "a new member": '{"box": {"x": 1, "y": 2}}',
    "a missing member": '{"box": {}}',
    "a first item": '{"tags": [1]}',
    "a repeated key": '{"id": 1, "id": 2}',
    "two on a line": '{"id": 1}{"id": 2}',
    "one on two lines": '{"id":\n1}',
    "a blank line": "",
    "a joined file's mark": '\ufeff{"id": 1}',
    "cut off": '{"id": 7, "text": "a',
    "not UTF-8": '{"text": "caf\udce9"}',
}


def cases(named):
    """A few run every day, and the others with the slow tests."""
    everyday = ("a decimal", "a quoted line break", "a short row", "a new key")
    return [
        pytest.param(late, id=name, marks=() if name in everyday else pytest.mark.slow)
        for name, late in named.items()
    ]


@pytest.mark.parametrize("late", cases(LATE_IN_CSV))
def test_a_late_surprise_in_csv_ends_as_a_survey_would(tmp_path, compare, seen, late):
    path = write(tmp_path / "a.csv", csv_lines(), late)
    if compare(path)["error"]:
        compare(path, on_error="skip")
    assert "again" in seen


@pytest.mark.parametrize("late", cases(LATE_IN_JSON))
def test_a_late_surprise_in_json_ends_as_a_survey_would(tmp_path, compare, seen, late):
    path = write(tmp_path / "a.jsonl", json_lines(), late)
    if compare(path)["error"]:
        compare(path, on_error="skip")
    assert "again" in seen


@pytest.mark.parametrize(
    "rows",
    [
        csv_lines('"a\ncat {n}"'),
        [*csv_lines(), ""],
        [*csv_lines()[:1000], *(row.replace("true", "7") for row in csv_lines()[1000:])],
    ],
    ids=["line breaks throughout", "a blank last line", "sorted by kind"],
)
@pytest.mark.slow
def test_text_whose_sampled_parts_are_not_alike_is_surveyed_at_once(tmp_path, compare, seen, rows):
    assert compare(write(tmp_path / "a.csv", rows))["error"] is None
    assert seen == set()


@pytest.mark.parametrize("late", [None, '{"id": 1.5, "new": 3}'])
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"where": "id<100", "columns": "text"},
        {"where": "new==3"},
        {"holdout": {"val": 0.1}, "holdout_key": "text", "bucket": "id:1000,2000"},
        {"types": "id=float"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_stages_end_as_after_a_survey(tmp_path, compare, seen, options, late):
    compare(write(tmp_path / "a.jsonl", json_lines(), late), **options)
    assert seen


def test_a_second_attempt_lists_and_warns_of_bad_rows_once(tmp_path, compare, seen):
    sources = {
        "dirty": write(tmp_path / "a.csv", [*csv_lines(), "short", ",,,,,"]),
        "late": write(tmp_path / "b.csv", csv_lines(), "x.jpg,1.5,0.5,true,,cat"),
    }
    outcome = compare(sources, on_error="skip")
    assert outcome["said"].count("bare delimiters") == 1
    assert outcome["files"]["rejects/dirty"].count(b"\n") == 1
    assert seen == {"skimmed", "again"}


def test_the_first_bad_row_is_named_though_a_later_one_is_found_first(tmp_path, compare):
    first = write(tmp_path / "a.csv", csv_lines(), "short")
    second = write(tmp_path / "b.csv", [*csv_lines(), "short"])
    assert f"a.csv, line {LATE + 1}:" in compare([first, second])["error"]


def test_skimmed_files_take_the_wider_types_of_other_files(tmp_path, compare, seen):
    wider = write(tmp_path / "b.jsonl", ['{"id": 0.5, "box": [1], "tags": ["a"], "new": 1}'])
    assert "id: double" in compare([write(tmp_path / "a.jsonl", json_lines()), wider])["fields"]
    assert seen == {"skimmed"}


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("late", ["", "x.jpg,1.5,0.5,true,,cat"])
@pytest.mark.slow
def test_a_wrong_guess_spares_the_leaves_of_earlier_versions(tmp_path, compare, seen, mode, late):
    build_index(write(tmp_path / "a.csv", csv_lines()), tmp_path / "old")
    outcome = compare(write(tmp_path / "b.csv", csv_lines(), late), **{mode: True})
    assert files(tmp_path / "old", "leaves/*").keys() <= outcome["files"].keys()
    assert "again" in seen


def test_text_that_changes_after_its_skim_is_refused(tmp_path, out, monkeypatch, seen):
    path, divide = write(tmp_path / "a.csv", csv_lines()), SourceBuild.divide

    def changing(*args):
        write(path, csv_lines("a dog {n}"))
        return divide(*args)

    monkeypatch.setattr(SourceBuild, "divide", changing)
    with pytest.raises(ManifestError, match="changed during the build"):
        build_index(path, out)
    assert "again" not in seen


def test_users_code_and_iterators_never_meet_a_guess(tmp_path, out, seen):
    path, types = write(tmp_path / "a.jsonl", json_lines(), '{"id": 1.5}'), set()

    def transform(batch):
        types.add(batch.schema.field("id").type)
        return batch

    build_index({"a": path, "b": Source(path, transform=transform)}, out)
    index = build_index({"a": path, "b": iter([{"id": 1}])}, out, overwrite=True)
    assert (types, len(index), seen) == ({pa.float64()}, ROWS + 2, set())


@pytest.mark.parametrize("finished", [2, None], ids=["while writing", "before the commit"])
def test_an_interrupted_build_keeps_its_finished_tasks(
    tmp_path, out, capsys, monkeypatch, finished
):
    path, ran = write(tmp_path / "a.csv", csv_lines()), []

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def run(task, original=WriteLeaves.__call__):
        return interrupt() if len(ran) == finished else ran.append(task) or original(task)

    with monkeypatch.context() as patch:
        patch.setattr(WriteLeaves, "__call__", run)
        patch.setattr(Transaction, "commit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            build_index(path, out, workers=1)
    build_index(path, out, progress=True)
    assert f"Reused {len(ran)} finished tasks" in capsys.readouterr().err
    assert len(Index.open(out)) == ROWS
    assert verify_index(out)
