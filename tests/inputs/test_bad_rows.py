import pytest

from mlindex.errors import ManifestError
from mlindex.inputs import InputOptions, find_inputs, scan
from mlindex.inputs.base.text import MAX_RECORD_BYTES
from mlindex.inputs.formats.csv import Delimited
from mlindex.storage import Location
from tests.inputs.reading import run

GOOD = {"a.csv": b'a.jpg,"x,\ny,"\n', "a.jsonl": b'{"a": 1}\n\n'}


@pytest.mark.parametrize("piece_bytes", [700, 1 << 20])
@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", b"b.jpg", "1 field, expected 2"),
        ("a.csv", b"b.jpg,x,y", "3 fields, expected 2"),
        ("a.csv", b'b.jpg,"x"y', "a quote opens"),
        ("a.csv", b"b.jpg,\xff", "not valid UTF-8"),
        ("a.jsonl", b'{"a": 1', "not valid JSON"),
        ("a.jsonl", b'{"a": 1}{"a": 2}', "not valid JSON"),
        ("a.jsonl", b"null", "expected an object"),
        ("a.jsonl", b'{"a": "\xff"}', "not valid UTF-8"),
        ("a.jsonl", b'{"a": "\\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", b'{"a":' + b"[" * 40 + b"]" * 40 + b"}", "nested deeper"),
        ("a.jsonl", b'{"a":' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nested deeper"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_reported_or_set_aside_with_its_line(read, name, bad, cause, piece_bytes):
    path = read.write(name, GOOD[name] * 200 + bad + b"\n" + GOOD[name] * 3)
    with pytest.raises(ManifestError, match=f"{name}, line 401: .*{cause}.*on_error='skip'"):
        read(path, piece_bytes=piece_bytes)
    result = read(path, piece_bytes=piece_bytes, on_error="skip")
    assert result.records == result.records[:1] * 203
    (reject,) = result.rejects
    assert (reject["file"], reject["line"]) == (str(path), 401)
    assert reject["text"] == bad.decode(errors="backslashreplace")


def test_thousands_of_bad_rows_are_all_kept(read):
    content = "path,n\n" + "a.jpg,1\nb.jpg,2\nbad.jpg\n" * 3000
    with pytest.raises(ManifestError, match="line 4:"):
        read.text(content, piece_bytes=30_000)
    result = read.text(content, piece_bytes=30_000, on_error="skip")
    assert [reject["line"] for reject in result.rejects] == list(range(4, 9002, 3))


def test_a_source_of_bad_rows_only_is_an_error_even_when_skipping(read):
    with pytest.raises(ManifestError, match="every row is bad"):
        read.text('{"a": \n{"b": \n', "a.jsonl", on_error="skip")


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ("", "", 1),
        ("a.jpg,1\n" * 30, ",1\n", 31),
        ('{"a": 1}\n{"a": "', '"}\n', 2),
        ('["', '"]', 1),
    ],
    ids=["alone", "csv", "jsonl", "json"],
)
def test_a_record_over_the_limit_stops_the_build(read, before, after, line):
    with pytest.raises(ManifestError, match=f"line {line}: the record is longer than .* 16 MiB"):
        read.text(before + "x" * (MAX_RECORD_BYTES + 9) + after, on_error="skip")


def test_a_record_of_megabytes_is_read(read):
    text = ('a "line",' + "x" * 10_000 + "\n") * 300
    content = 'path,text\na.jpg,"' + text.replace('"', '""') + '"\nb.jpg,x\n'
    assert read.text(content).rows == [("a.jpg", text), ("b.jpg", "x")]


def test_the_rows_after_an_unclosed_quote_are_not_parsed_one_by_one(read, monkeypatch):
    taken, parse = [], Delimited.parse

    def counting(self, *arguments, **options):
        block, columns = parse(self, *arguments, **options)
        taken.append(block.tally["rows"])
        return block, columns

    monkeypatch.setattr(Delimited, "parse", counting)
    path = read.write("a.csv", 'path,text\na.jpg,"x, y"\nb.jpg,"x\n' + "c.jpg,x\n" * 400_000)
    with pytest.raises(ManifestError, match="line 3: a quote opens"):
        read(path, quoting="csv", piece_bytes=1 << 30)
    assert sum(taken) < 10


def test_a_byte_that_the_named_encoding_lacks_spoils_only_its_row(read):
    result = read.text(b"a.jpg,caf\xe9\nb.jpg,\x81\n", encoding="cp1252", on_error="skip")
    assert (result.rows, result.rejects[0]["line"]) == ([("a.jpg", "café")], 2)


def test_keys_that_few_records_have_are_read_below_the_limit(read):
    records = read([{f"k{n}": n} for n in range(300)]).records
    assert [record[f"k{n}"] for n, record in enumerate(records)] == list(range(300))
    with pytest.raises(ManifestError, match="2,100 records have 2,100 different keys"):
        read({f"k{n}": n} for n in range(2100))


def test_many_fields_that_are_rare_but_recur_are_not_taken_for_ids(tmp_path):
    (tmp_path / "rare.jsonl").write_text("".join(f'{{"k{n % 1001}": 1}}\n' for n in range(4004)))
    scratch = Location.of(tmp_path)
    inputs = find_inputs(tmp_path / "rare.jsonl")
    found = scan(inputs, InputOptions(), run=run, scratch=scratch, rejects=scratch)
    assert (len(found.schema), sum(piece.rows for piece in found.pieces)) == (1001, 4004)
