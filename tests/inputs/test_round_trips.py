"""Random tables, written in every dialect and read back in pieces of any size."""

import csv
import gzip
import io
import json
import random

import pytest

from mlindex.inputs.base.dialect import Dialect, TextLayout
from mlindex.inputs.formats import json_document, lines
from mlindex.inputs.formats.csv import Delimited

WORDS = ["cat", "a dog", "naïve", "猫", "🙂", "\u2028", "\x85", "#", "NA", "007", "\\", "'", " "]
MARKS = [",", ";", "|", "\t", "#;#", '"', '""', "\n", "\r\n", "\r", "\n9.jpg,1,2.5,x\n", "\0"]


@pytest.fixture
def rng(request, monkeypatch):
    rng = random.Random(request.node.name)
    monkeypatch.setattr(lines, "BLOCK_BYTES", rng.choice([1, 50, 300, 1 << 20]))
    monkeypatch.setattr(json_document, "_WINDOW", rng.choice([1, 7, 100, 1 << 20]))
    return rng


def table(rng, marks):
    def caption():
        return "A " + "".join(rng.choices(WORDS + marks, k=rng.randrange(6)))

    def number(value):
        return None if rng.random() < 0.1 else value

    return [
        (
            f"{rng.choice(['', '#', 'é/'])}{row}.jpg",
            number(rng.randrange(-5, 10 ** rng.randrange(1, 19))) if row else 1,
            number(rng.uniform(-1, 1) * 10.0 ** rng.randrange(-20, 20)) if row else 0.5,
            caption(),
        )
        for row in range(rng.choice([1, 2, 5, 40]))
    ]


def saved(rng, text):
    text = text.removesuffix("\n").removesuffix("\r") if rng.random() < 0.3 else text
    data = text.encode(rng.choice(["utf-8"] * 5 + ["utf-8-sig", "utf-16"]))
    return gzip.compress(data) if rng.random() < 0.1 else data


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("quoting", ["minimal", "all", "none"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", "#;#", ", "])
def test_delimited_text_comes_back_unchanged(read, rng, delimiter, quoting, seed):
    plain = [m for m in MARKS if not set(m) & set("\r\n" + delimiter)]
    rows = table(rng, plain if quoting == "none" else MARKS)
    header = [("path", "n", "score", "caption")] * rng.randrange(2)

    def cell(value):
        text = "" if value is None else str(value)
        needed = set(text) & set('"\r\n') or delimiter.strip(" ") in text
        needed = needed or (delimiter == ", " and text != text.strip())
        if quoting == "all" or (quoting == "minimal" and needed):
            return '"' + text.replace('"', '""') + '"'
        return text

    if quoting == "none" and delimiter == ", ":
        rows = [(*row[:3], row[3].strip(" ")) for row in rows]
    end = rng.choice(["\n", "\r\n"])
    text = "".join(delimiter.join(map(cell, row)) + end for row in header + rows)
    data = saved(rng, text)
    for piece_bytes in (rng.randrange(20, 600), 1 << 20):
        result = read.text(data, piece_bytes=piece_bytes)
        assert result.rows == rows, text
        assert result.names == list(header[0] if header else ("f0", "f1", "f2", "f3"))


@pytest.mark.slow
def test_a_split_at_every_byte_gives_the_same_records_and_rejects(read):
    rows = [("a.jpg", 'x\n"b.jpg","y"\nc.jpg,z\n'), ("d.jpg", ""), ("e.jpg", "\n\nf.jpg,g")]
    text = io.StringIO()
    csv.writer(text).writerows([("path", "text"), *rows, ("bad.jpg", "1", "2"), *rows])
    for piece_bytes in range(25, len(text.getvalue())):
        result = read.text(text.getvalue(), piece_bytes=piece_bytes, on_error="skip")
        assert result.rows == rows * 2
        assert [(r["line"], r["text"]) for r in result.rejects] == [(10, "bad.jpg,1,2")]


@pytest.mark.parametrize(
    "dialect",
    [
        Dialect(",", True, width=2),
        Dialect(",", False, width=2),
        Dialect(",", False, overflow="last", width=2),
        Dialect(",,", True, width=2),
        Dialect(" ", False, overflow="last", width=2),
        Dialect(" ", False, overflow="path", width=2),
        Dialect("\t", False, overflow="last", width=2),
        Dialect("\t", True, width=2),
        Dialect("", True, width=1),
    ],
)
def test_the_fast_paths_agree_with_the_rules_on_any_bytes(dialect):
    rng, names = random.Random(0), ("a", "b")[: dialect.width]
    parser = Delimited(TextLayout(dialect, names), {})
    types = dict.fromkeys(names, "string")
    parts = [
        "",
        "x",
        "x",
        "x",
        "# ",
        '",\n\n# ,\n,"',
        " ",
        "\t",
        ",",
        '"',
        "\r",
        "\n",
        '"x"',
        '"x,"',
        '"\n,"',
        '""""',
    ]
    taken = 0
    for _ in range(1200):
        cells = [["".join(rng.choices(parts, k=rng.randrange(1, 3))) for _ in names] for _ in "12"]
        data = "".join(dialect.delimiter.join(row) + "\n" for row in cells).encode()
        if grid := parser.grid(data):
            taken += 1
            data = data[: grid.size]
            block, columns = parser.parse(data, len(data), final=True)
            (batch,) = parser.read(data, grid.clean, types)
            assert (batch.columns, block.faults) == (columns, []), data
            assert [grid.column(index) for index in range(len(names))] == columns, data
            assert +grid.tally == +block.tally, data
    assert taken > 10


def json_value(rng, depth=0):
    makers = [
        lambda: None,
        lambda: rng.random() < 0.5,
        lambda: rng.randrange(10 ** rng.choice([2, 17, 25])),
        lambda: rng.uniform(-9, 9),
        lambda: rng.choice([*WORDS, *MARKS, "2024-01-02"]),
        lambda: [json_value(rng, depth + 1) for _ in range(rng.randrange(3))],
        lambda: {k: json_value(rng, depth + 1) for k in rng.sample("xy", rng.randrange(3))},
    ]
    return rng.choice(makers if depth < 2 else makers[:5])()


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("form", ["lines", "array", "object", "memory"])
def test_json_values_come_back_unchanged(read, rng, form, seed):
    usual = {name: json_value(rng) for name in "abc"}
    records = [
        {"id": n}
        | {k: json_value(rng) if rng.random() < 0.03 else v for k, v in usual.items()}
        | ({"late": json_value(rng)} if n > 30 and rng.random() < 0.2 else {})
        for n in range(rng.choice([2, 40]))
    ]
    style = {"ensure_ascii": rng.random() < 0.5}
    if form == "lines":
        text = "".join(json.dumps(record, **style) + "\n" for record in records)
    else:
        document = records if form == "array" else {"v": 1.25, "tags": ["x"], "data": records}
        text = json.dumps(document, indent=rng.choice([None, 1]), **style)
    source = records if form == "memory" else read.write("data.json", saved(rng, text))
    result = read(source, piece_bytes=rng.choice([30, 400, 1 << 20]))
    assert result.records == [dict.fromkeys(result.names) | record for record in records]
