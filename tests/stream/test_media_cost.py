"""The build's summary and `plan` say what remote media will cost."""

import json

import pyarrow as pa
import pytest

from mlindex import build_index
from mlindex.stream.media_cost import Drawn, media_cost
from tests.commands import mlindex

ROWS, SIZE = 20_480, 100_000


def in_tars(folder="s3://bucket", **fields):
    starts = [(n // 1024, n % 1024 * (SIZE + 512)) for n in range(ROWS)]
    paths = [f"{folder}/{tar}.tar#bytes={start}-{start + SIZE - 1}" for tar, start in starts]
    return pa.table({"path": paths, **fields})


def cost_of(index, shuffle=True):
    drawn = [Drawn(s, p, p.rows) for s in index.root.sources for p in s.partitions]
    return media_cost(index.folder, drawn, shuffle=shuffle)


@pytest.mark.parametrize(
    ("options", "shuffle", "per_request"),
    [({}, True, 16), ({"shuffle": True}, True, 1), ({"shuffle": False}, False, 40)],
)
def test_it_follows_the_order_of_the_index(out, options, shuffle, per_request):
    cost = cost_of(build_index(in_tars(), out, **options), shuffle)
    assert cost.requests == pytest.approx(ROWS / per_request, rel=0.15)
    assert cost.bytes == pytest.approx(ROWS * SIZE, rel=0.01)
    assert (cost.advice is not None) == (per_request == 1)


def test_whole_files_are_a_request_each_and_the_advice_names_their_field(out):
    urls = [f"https://example.com/{n}.jpg?size=2" for n in range(ROWS)]
    cost = cost_of(
        build_index(pa.table({"url": urls, "page": ["https://example.com/"] * ROWS}), out)
    )
    assert str(cost) == "about 20,480 requests"
    assert (
        cost.advice == "A build with copy_media='FOLDER' and media=['url'] would take about 1,280."
    )


def test_the_address_that_a_shard_s_picture_came_from_is_not_fetched(out, tmp_path):
    urls = [f"https://example.com/{n}.jpg" for n in range(ROWS)]
    cost = cost_of(build_index(in_tars(url=urls), out))
    assert (cost.requests, cost.advice) == (pytest.approx(ROWS / 16, rel=0.15), None)
    assert cost_of(build_index(in_tars("/data", url=urls), tmp_path / "local")) is None


def test_local_media_and_text_cost_nothing(out):
    assert cost_of(build_index(in_tars("/data", text=["a"] * ROWS), out)) is None


def test_the_summary_and_plan_give_it(out, capsys):
    build_index(in_tars(label=[n // 100 for n in range(ROWS)]), out, progress=True)
    assert "an epoch's media is about 2.0 GB in 20," in capsys.readouterr().err
    command = ["plan", out, "--steps", "10", "--batch-size", "50", "--world-size", "2"]
    assert (
        "about 100.0 MB in 1,000 requests. A build with --copy-media FOLDER"
        in mlindex(*command).out
    )
    media = json.loads(mlindex(*command, "--json").out)["media"]
    assert media == {"requests": 1000, "bytes": 1000 * SIZE}
