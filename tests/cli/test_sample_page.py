"""`sample --html`, and what all pages promise."""

import base64
import io
import json
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mlindex import Source, build_index
from mlindex.inputs.media.probing import probe
from mlindex.storage import Location, RetryPolicy
from tests.cli.markup import page_of
from tests.commands import mlindex
from tests.indexes import write_index
from tests.inputs.media.files import picture, sound, tar, video, zipped
from tests.sampling import on_ranks
from tests.servers import FileHandler, http_server
from tests.tokenizer import END, make_tokenizer, saved

pytestmark = pytest.mark.filterwarnings(
    "default::mlindex.MlindexWarning", "ignore:.*is copied into the index"
)

SHADES = {f"{n}.png": 40 * n for n in range(4)}
PICTURES = {name: picture(600, 300, shade=shade) for name, shade in SHADES.items()}


def whole(tmp_path, count, *words):
    """The page of an index's first records, in their stored order."""
    job = ["sample", tmp_path / "index", "--batch-size", count, "--no-shuffle"]
    return page_of(tmp_path, *job, *words)


def thumbnails(node):
    found = (img.attributes["src"].partition(",")[2] for img in node.all("img"))
    return [Image.open(io.BytesIO(base64.b64decode(text))) for text in found]


def shades(node):
    return [image.getpixel((0, 0))[0] for image in thumbnails(node)]


@pytest.mark.parametrize("where", ["loose", "tar", "zip", "http", "http tar", "bytes", "struct"])
def test_each_record_gets_its_own_thumbnail(tmp_path, http, where):
    for name, data in {**PICTURES, "a.tar": tar(PICTURES), "a.zip": zipped(PICTURES)}.items():
        (tmp_path / name).write_bytes(data)
    values = [{"bytes": d, "path": n} if where == "struct" else d for n, d in PICTURES.items()]
    pq.write_table(pa.table({"path": values}), tmp_path / "a.parquet")
    named = [{"path": name} for name in PICTURES]
    inputs = {"loose": named, "http": named, "http tar": f"{http.url}/a.tar"}
    inputs |= {"tar": tmp_path / "a.tar", "zip": tmp_path / "a.zip"}
    build_index(inputs.get(where, tmp_path / "a.parquet"), tmp_path / "index")
    root = {"loose": tmp_path, "http": http.url}.get(where)
    page = whole(tmp_path, 4, "--fetch", "path", *(["--prefix", f"path={root}/"] if root else []))
    assert shades(page) == pytest.approx(list(SHADES.values()), abs=2)
    assert thumbnails(page)[0].size == (256, 128)
    assert "600 x 300 PNG" in page.text
    assert page.outcome.err == ""


def test_files_in_a_bucket_are_read_with_the_storage_options(tmp_path, moto):
    url = f"{moto.url}/{tmp_path.name}"
    Location.of(f"{url}/1.png", moto.options).write(PICTURES["1.png"])
    build_index([{"path": f"{url}/1.png"}], f"{url}/index", storage_options=moto.options)
    given = {k: v if isinstance(v, str) else json.dumps(v) for k, v in moto.options.items()}
    options = [f"--storage-option={key}={value}" for key, value in given.items()]
    page = page_of(tmp_path, "sample", f"{url}/index", "--batch-size=1", "--fetch=path", *options)
    assert shades(page) == pytest.approx([40], abs=2)


def test_the_token_of_an_index_goes_to_no_other_host(tmp_path):
    tokens = {}

    class Handler(FileHandler):
        def do_GET(self):
            tokens[self.server.url, self.path] = self.headers["Authorization"]
            super().do_GET()

    (tmp_path / "a.png").write_bytes(picture())
    with http_server(tmp_path, Handler) as own, http_server(tmp_path, Handler) as other:
        build_index([{"path": f"{one.url}/a.png"} for one in (own, other)], tmp_path / "index")
        flags = ["--fetch=path", '--storage-option=headers={"Authorization": "Bearer t"}']
        page_of(tmp_path, "sample", f"{own.url}/index", "--batch-size=2", *flags)
    assert (tokens[own.url, "/a.png"], tokens[other.url, "/a.png"]) == ("Bearer t", None)


def test_an_index_on_the_web_shows_no_local_file_unless_its_folder_is_named(tmp_path, http):
    (tmp_path / "a.png").write_bytes(picture())
    build_index([{"path": str(tmp_path / "a.png"), "name": "a.png"}], tmp_path / "index")
    words = ["sample", f"{http.url}/index", "--batch-size=1"]
    assert not page_of(tmp_path, *words, "--fetch=path").all("img")
    assert page_of(tmp_path, *words, "--fetch=name", f"--prefix=name={tmp_path}/").all("img")


def test_the_beginning_of_a_sound_can_be_played(tmp_path):
    build_index([{"audio": sound(samples=8000 * 40)}], tmp_path / "index")
    page = whole(tmp_path, 1, "--fetch", "audio")
    (player,) = page.all("audio")
    data = base64.b64decode(player.attributes["src"].removeprefix("data:audio/mpeg;base64,"))
    assert probe(io.BytesIO(data), "mp3")["duration"] == pytest.approx(30, abs=0.5)
    assert "First 30 s of 40.0 s" in page.text


@pytest.mark.parametrize("pack", [{}, {"pack": "input_ids:32"}])
def test_tokens_are_shown_as_text_while_their_tokenizer_is_as_it_was(tmp_path, http, pack):
    tokenizer = saved(make_tokenizer(), tmp_path / "model")
    build_index([{"text": "a <b> kite"}], tmp_path / "index", tokenize={"text": tokenizer}, **pack)
    assert whole(tmp_path, 1).all("dd")[0].text == f"a <b> kite{END}"
    remote = page_of(tmp_path, "sample", f"{http.url}/index", "--batch-size=1")
    assert "is on the web" in remote.all("warning")[0].text
    saved(make_tokenizer(size=400), tmp_path / "model")
    page = whole(tmp_path, 1)
    assert "has changed" in page.all("warning")[0].text
    assert "kite" not in page.text


def test_a_path_wraps_between_its_steps(tmp_path):
    build_index([{"path": "s3://me:hunter2@b/cats/0.tar#bytes=0-9"}], tmp_path / "index")
    page = whole(tmp_path, 1)
    assert "/<wbr>cats/<wbr>0.tar<wbr>#bytes" in page.source
    assert "hunter2" not in page.text


def test_a_long_step_wraps_between_its_words_and_numbers_are_folded(tmp_path):
    record = {"path": "a_b/recordings_of_today.wav", "ids": list(range(100))}
    build_index([record], tmp_path / "index")
    page = whole(tmp_path, 1)
    assert "a_b/<wbr>recordings_<wbr>of_<wbr>today<wbr>.wav" in page.source
    assert len(page.all("start")[0].text) < 50


def test_a_host_that_does_not_answer_is_not_asked_for_every_record(tmp_path, monkeypatch):
    policy = RetryPolicy(retries=0, timeout=0.2, deadline=0.1, silence=0.2)
    monkeypatch.setattr("mlindex.cli.pages.thumbnails._POLICY", policy)
    asked, done = [], threading.Event()

    class Silent(FileHandler):
        def do_GET(self):
            asked.append(self.path)
            done.wait(30)

    with http_server(tmp_path, Silent) as server:
        build_index([{"path": f"{server.url}/{n}.png"} for n in range(50)], tmp_path / "index")
        page = whole(tmp_path, 50, "--fetch", "path")
        done.set()
    assert len(asked) <= 8
    assert "50 cannot be read" in page.outcome.err


def test_a_file_that_cannot_be_shown_gets_a_note_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr("mlindex.cli.pages.thumbnails.MOST_BYTES", 50_000)
    monkeypatch.setattr("mlindex.cli.pages.thumbnails.MOST_PIXELS", 500_000)
    noise = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(noise, "jpeg")
    files = {
        "cut.jpg": (noise.getvalue()[:900], "Damaged picture"),
        "error.jpg": (b"<html>404</html>", "Not a picture16 B of HTML"),
        "drawing.eps": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "Not a picture"),
        "empty.png": (b"", "Empty"),
        "long.png": (bytes(50_001), "Too large to show"),
        "wide.png": (picture(1000, 1000), "Too large to show1000 x 1000"),
        "a.wav": (sound(), "0.5 s, 8,000 Hz"),
        "a.mp4": (video("mp4", "mpeg4"), "First frame of a 64 x 48 video"),
        "good.png": (picture(), "3 x 2 PNG"),
    }
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    notes = {name: note for name, (_, note) in files.items()} | {
        "gone.png": "Missing",
        "good.png#bytes=0-9&xxh3=0000000000000000": "fail their checksum",
        "good.png#bytes=0-9999": "Cannot be read",
        "good.png#bytes=0-9999999": "Too large to show",
        "good.png#bytes=x": "is not a range path",
        None: "No path",
    }
    build_index([{"path": name} for name in notes], tmp_path / "index")
    page = whole(tmp_path, len(notes), "--fetch", "path", "--prefix", f"path={tmp_path}/")
    for figure, note in zip(page.all("figure"), notes.values(), strict=True):
        assert note in figure.text
    assert len(page.all("img")) == 2
    assert "8 files could not be shown" in page.outcome.err


def test_a_member_that_inflates_past_the_limit_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr("mlindex.cli.pages.thumbnails.MOST_BYTES", 50_000)
    (tmp_path / "a.zip").write_bytes(zipped({"a.png": bytes(10**6)}))
    build_index(tmp_path / "a.zip", tmp_path / "index")
    assert "Too large to show" in whole(tmp_path, 1, "--fetch", "path").text


def test_deep_and_transparent_pictures_stay_visible(tmp_path):
    images = [Image.fromarray(np.array([[9000] * 16 + [60000] * 16], np.uint16))]
    images += [Image.new(mode, (9, 9)) for mode in ("RGBA", "P", "CMYK", "1")]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.tif")
    paths = [str(tmp_path / f"{number}.tif") for number in range(len(images))]
    build_index([{"views": paths}], tmp_path / "index")
    page = whole(tmp_path, 1, "--fetch", "views")
    assert shades(page) == pytest.approx([0, 0x99, 0, 255, 0], abs=3)


def test_the_page_has_the_steps_and_ranks_that_are_printed(tmp_path):
    index = write_index(tmp_path / "index", {"a": 90, "b": {"x": 50}})
    (tmp_path / "state").write_text(json.dumps(on_ranks(index, 6, 2)[0].state_dict(step=40)))
    job = ["sample", index.url, "--state", tmp_path / "state", "--start-step", 11, "--steps", 3]
    for flags, whose, count in (([], "all ranks", 18), (["--rank", 1], "rank 1 of 2", 9)):
        page, printed = page_of(tmp_path, *job, *flags), mlindex(*job, *flags, "--with-ids").lines
        assert page.outcome.lines == printed
        assert [h.text.partition(":")[0] for h in page.all("h2")] == [
            f"Step {step} {whose}" for step in (11, 12, 13)
        ]
        assert len(printed) == count
        for card, record in zip(page.all("card"), printed, strict=True):
            assert f"{record['__source__']} row {record['__row__']} " in card.text
            assert record["text"] in [value.text for value in card.all("dd")]


def test_a_page_ends_at_its_limits_and_says_so(tmp_path, monkeypatch):
    build_index(
        [{"text": "<" * 10**5, "ids": [7] * 5000}, {"text": "", "ids": None}], tmp_path / "index"
    )
    monkeypatch.setattr("mlindex.cli.pages.records.MOST_PAGE_BYTES", 200_000)
    page = whole(tmp_path, 2, "--steps", 10)
    assert len(page.source) < 220_000
    assert f"Only the first {len(page.all('card'))} records" in page.text
    assert "100,000 characters" in page.text
    assert "5,000 items" in page.text
    assert len(page.outcome.lines) == 20
    monkeypatch.undo()
    write_index(tmp_path / "other", {"a": 2000})
    page = page_of(tmp_path, "sample", tmp_path / "other", "--batch-size", 600, "--steps", 3)
    assert len(page.all("card")) == 1024
    assert "room for only the first 1,024 records" in page.outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--fetch text", "--fetch needs --html"),
        ("--fetch txt --html OUT", "Did you mean 'text'?"),
        ("--fetch text --columns id --html OUT", "among the --columns"),
    ],
)
def test_a_mistake_writes_no_page(tmp_path, words, message):
    write_index(tmp_path, {"a": 9})
    flags = words.replace("OUT", str(tmp_path / "out")).split()
    assert message in mlindex("sample", tmp_path, "--batch-size", 1, *flags).err
    assert not (tmp_path / "out").exists()


PAGES = ["inspect", "plan --batch-size 2 --steps 100", "sample --batch-size 4 --steps 9"]


@pytest.mark.parametrize("command", PAGES)
def test_users_text_stays_text(tmp_path, command):
    odd = "\"'></title></style><script>x</script><img src=x>&amp;"
    records = [{odd: odd, "kind": f"{odd}\x1b[2J\u202e{n % 2}", "zwj": "👩‍🚀"} for n in range(9)]
    source = Source(records, bucket="kind", attributes={f"{odd}2": odd})
    build_index({odd: source}, tmp_path / "<script>")
    name, *flags = command.split()
    page = page_of(
        tmp_path, name, tmp_path / "<script>", *flags, *["--fetch", odd] * (name == "sample")
    )
    assert odd in page.text
    assert name == "plan" or "👩‍🚀" in page.text
    assert not {"\x1b", "\u202e"} & set(page.source + page.outcome.out + page.outcome.err)
    assert not {node.tag for node in page.all()} & {"script", "img", "link"}
    assert not {key for node in page.all() for key in node.attributes} & {"src", "href"}


@pytest.mark.parametrize("command", PAGES)
def test_credentials_never_reach_a_page(tmp_path, http, command):
    host = http.url.removeprefix("http://")
    paths = [f"http://me:hunter2@{host}/a.png", f"{http.url}/a.png?X-Amz-Signature=hunter2"]
    paths += [f"{' ' * 262}http://me:hunter2@{host}/a.png", "by key-of-hunter2"]
    records = [{"path": path, "list": [path]} for path in paths] * 3
    build_index({"a": Source(records, attributes={"root": paths[1]})}, tmp_path / "index")
    name, *flags = command.split()
    flags += ["--storage-option", 'headers={"X-Api-Key": "key-of-hunter2"}']
    flags += ["--fetch", "path"] * (name == "sample")
    page = page_of(tmp_path, name, f"http://me:hunter2@{host}/index?token=hunter2", *flags)
    assert host in page.text
    assert "hunt" not in page.source
