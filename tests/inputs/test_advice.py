"""The flags that an error suggests, once given, read every record."""

import json
import random
import re
import shlex

import pytest

from mlindex import Index, ManifestError
from mlindex.cli import main
from mlindex.wording import options_as_flags

SWITCHES = {
    "--ragged": {"ragged": True},
    "--header": {"header": True},
    "--no-header": {"header": False},
}
FLAG = r"--(?:ragged|header|no-header)|--(?!on-error)[a-z]+ (?:'[^']*'|,|\S*[^\s.,)])"
NAMES = [["path", "caption", "width", "score"], ["Bild", "Befund", "Breite", "Wert"]]


def suggestions(message):
    """Each group of flags in a message, as words for the command line."""
    return [shlex.split(flags) for flags in re.findall(f"(?:{FLAG})(?: (?:{FLAG}))*", message)]


def as_options(words):
    options, words = {}, iter(words)
    for word in words:
        options |= SWITCHES.get(word) or {word.removeprefix("--"): next(words)}
    return options


def outcomes(read, path):
    """The records without options, or else with each of those that the error suggests."""
    try:
        with options_as_flags():
            return [read(path)]
    except ManifestError as error:
        message = str(error)
    return [read(path, **as_options(words)) for words in suggestions(message)]


def untidy_table(rng):
    """Text with one of the faults that real manifests have, and the key of each of its records."""
    delimiter, count = rng.choice([",", ";", "\t", "|"]), rng.choice([4, 12, 40, 400])
    keys = list(map(rng.choice(["images/{}.jpg", "clip_{}"]).format, range(count)))
    rows = [
        [key, rng.choice(["a cat", "two dogs", "owl"]), str(n), "0.5"] for n, key in enumerate(keys)
    ]
    header = list(rng.choice(NAMES)) if rng.random() < 0.6 else []
    some = rng.sample(rows, rng.choice([1, count // 4, count // 2]))
    fault = rng.choice(["short", "long", "lists", "more names", "fewer names", "ends", "quote"])
    if fault == "short":
        for row in some:
            del row[rng.randrange(1, 4) :]
    elif fault == "long":
        for row in some:
            row += ["and so on"] * rng.randrange(1, 3)
    elif fault == "lists":
        header = header[:2]
        for row in rows:
            row[1:] = [f"{n}:0.9" for n in range(rng.randrange(1, 7))]
    elif fault == "more names":
        header += ["note"] * bool(header)
    elif fault == "fewer names":
        header = header[:-1]
    elif fault == "ends":
        for row in rng.choice([[header] if header else some, some, rows]):
            row += [""] * 2
    else:
        for row in rows[::2]:
            row[1] = f'"a cat{delimiter} asleep"'
        rows[-1][1] = '"Go" he said'
    lines = [header, *rows] if header else rows
    return "".join(delimiter.join(line) + "\n" for line in lines), keys


@pytest.mark.parametrize("seed", range(8))
def test_following_the_error_about_a_table_gives_every_record(read, seed):
    rng = random.Random(seed)
    for _ in range(12):
        content, keys = untidy_table(rng)
        path = read.write(rng.choice(["list.txt", "list.csv"]), content)
        results = outcomes(read, path)
        assert keys in [[row[0] for row in result.rows] for result in results], content


def built(read, name, content, capsys):
    """The records after following a command's first advice, once."""
    command = ["build", str(read.write(name, content)), "-o", str(read.folder / "index"), "-q"]
    assert main(command) == 1
    advised = suggestions(capsys.readouterr().err)[0]
    assert main([*command, *advised]) == 0
    return [tuple(record.values()) for record in Index.open(read.folder / "index")]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (
            "a.jpg 1,2,3,4\nb.jpg\nc.jpg 1,2,3,4 5,6,7,8\n",
            [("a.jpg", "1,2,3,4"), ("b.jpg", ""), ("c.jpg", "1,2,3,4 5,6,7,8")],
        ),
        (
            "a.jpg\t1:.9\t2:.8\t3:.7\nb.jpg\t4:.9\t5:.8\nc.jpg\t6:.9\t7:.8\n",
            [("a.jpg", "1:.9\t2:.8\t3:.7"), ("b.jpg", "4:.9\t5:.8"), ("c.jpg", "6:.9\t7:.8")],
        ),
        (
            "a.jpg,3,a cat, asleep\nb.jpg,4,a dog\nc.jpg,5,an owl, a fox, an elk\n",
            [
                ("a.jpg", 3, "a cat, asleep"),
                ("b.jpg", 4, "a dog"),
                ("c.jpg", 5, "an owl, a fox, an elk"),
            ],
        ),
        (
            'path,caption,note\na.jpg,"x, y"\nb.jpg,z\n',
            [("a.jpg", "x, y", ""), ("b.jpg", "z", "")],
        ),
        ("Bild,Breite,Notiz\na.jpg,3\nb.jpg,4\n", [("a.jpg", 3, ""), ("b.jpg", 4, "")]),
        ("width;height\n512;1\n1.024;2\n", [(512.0, 1), (1.024, 2)]),
        ("path,text\na.jpg,café\n".encode("cp1252"), [("a.jpg", "café")]),
        ("path,caption\n", [("path", "caption")]),
    ],
    ids=["boxes", "labels", "clauses", "more names", "odd names", "thousands", "cp1252", "header"],
)
def test_a_commands_first_advice_gives_the_right_fields(read, capsys, content, rows):
    assert built(read, "list.txt", content, capsys) == rows


PICTURES = [{"file_name": "a.jpg"}, {"file_name": "b.jpg"}]
CLASSES = [{"name": name} for name in ("owl", "fox", "elk")]


@pytest.mark.parametrize(
    ("document", "count"),
    [
        ({"licenses": [{"id": 1}], "images": PICTURES, "categories": CLASSES}, 2),
        ({"clips": PICTURES * 5, "classes": CLASSES}, 10),
        ({"version": 1, "data": {"images": PICTURES, "categories": CLASSES}}, 2),
        ({"info": {"year": 2020}, "splits": {"train": PICTURES}}, 2),
        ({"database": {f"v{n}": {"labels": CLASSES} for n in range(150)}}, 150),
        ({"u1": {"words": CLASSES}, "u2": {"words": CLASSES}}, 2),
        ({"a.jpg": CLASSES, "b.jpg": CLASSES}, 2),
    ],
    ids=range(7),
)
def test_the_advised_part_of_a_document_is_its_records(read, capsys, document, count):
    assert len(built(read, "a.json", json.dumps(document), capsys)) == count


def test_records_whose_keys_are_ids_are_refused_with_a_way_to_read_them(read, capsys):
    content = "".join(f'{{"k{n}": 1}}\n' for n in range(2100))
    assert built(read, "a.jsonl", content, capsys) == [(f"k{n}", 1) for n in range(2100)]


@pytest.mark.parametrize(
    ("first", "second", "rows"),
    [
        ('{"text": 1}\n{"text": 2}\n', "text\nx\n", [("1",), ("2",), ("x",)]),
        ("path,n\na.jpg,1\n", "b.jpg,2\n", [("a.jpg", 1), ("b.jpg", 2)]),
    ],
)
def test_files_that_disagree_are_joined_by_the_advice(read, first, second, rows):
    paths = [read.write("1.txt", first), read.write("2.csv", second)]
    assert [result.rows for result in outcomes(read, paths)] == [rows]


@pytest.mark.parametrize(
    ("lines", "first"),
    [
        (["AB 0.5 6.0##he sits.", "CD 1.5 7.0##she, too."], ("AB 0.5 6.0", "he sits.")),
        (["A1 0.5 6.0##he sits.", "C2 1.5 7.0##she, too."], ("A1 0.5 6.0", "he sits.")),
        (["a.jpg<sep>a cat", "b.jpg<sep>a dog"], ("a.jpg", "a cat")),
        (["a.jpg@@3", "b.jpg@@4"], ("a.jpg", 3)),
        (["a.jpg:3", "b.jpg:4"], ("a.jpg", 3)),
        (["a.jpg，猫", "b.jpg，狗"], ("a.jpg", "猫")),
        (["L1 +++$+++ Go on.", "L2 +++$+++ No."], ("L1", "Go on.")),
        (["71_!_3_!_news", "72_!_4_!_sport"], (71, 3, "news")),
        (["a.jpg 1,2,3,4", "b.jpg", "c.jpg"], ("a.jpg", "1,2,3,4")),
        (["a.jpg,cat", "b.jpg", "c.jpg"], ("a.jpg", "cat")),
        (["http://x.org/a.jpg##cat", "http://x.org/b.jpg##dog"], ("http://x.org/a.jpg", "cat")),
        (["apple 12", "pear 7", "plum 3"], ("apple", 12)),
        (["a.wav|one", 'b.wav|"Two."', "c.wav|three"], ("a.wav", "one")),
        (
            [f"SPEAKER m 1 {n}.5 <NA> s{n} <NA>" for n in range(3)],
            ("SPEAKER", "m", 1, 0.5, "<NA>", "s0", "<NA>"),
        ),
        (["EU NNP B-ORG", "rejects VBZ O", "Peru NNP B-LOC"], ("EU", "NNP", "B-ORG")),
    ],
    ids=range(15),
)
def test_a_stop_names_a_flag_for_each_reading_and_either_ends_it(read, lines, first):
    results = outcomes(read, read.write("list.txt", "\n".join(lines)))
    assert [(len(one.rows), one.warnings) for one in results] == [(len(lines), "")] * 2
    assert results[0].rows[0] == first
    assert results[0].rows != results[1].rows
