"""An index from the web cannot have `fetch` read a local file that the user did not offer."""

import json

import pytest
from torch.utils.data import DataLoader

from mlindex import (
    ArgumentError,
    Index,
    Loader,
    MultiLevelBatchSampler,
    RecordDataset,
    build_index,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORMATS = pytest.mark.parametrize("record_format", ["dict", "numpy", "torch", "arrow"])


@pytest.fixture
def served(tmp_path, http, monkeypatch):
    """Gives the URL of an index whose one record has this path."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "media").mkdir()
    (tmp_path / "media/a").write_text("picture")

    def serve(path):
        build_index([{"path": path}], "index", overwrite=True)
        return f"{http.url}/index"

    return serve


def fetched(url, remap=None, **options):
    sampler = MultiLevelBatchSampler(url, 1, **options)
    batch = Loader(sampler, RecordDataset(fetch="path", remap=remap)).peek()
    return (batch if isinstance(batch, dict) else batch.to_pydict())["__bytes__"][0]


@pytest.mark.parametrize(
    "path", ["secret", "{}/secret", "file://{}/secret", "secret#bytes=0-1", "simplecache://secret"]
)
def test_no_spelling_of_a_local_path_is_read(served, tmp_path, path):
    index = Index.open(served(path.format(tmp_path)))
    for record in (index[0], *index, *next(iter(MultiLevelBatchSampler(index, 1)))):
        for fetch_as in ("bytes", "file"):
            with pytest.raises(ArgumentError, match="is from the web"):
                RecordDataset(fetch="path", fetch_as=fetch_as)[record]


@FORMATS
def test_the_mark_reaches_a_plain_data_loader_s_workers(served, record_format):
    sampler = MultiLevelBatchSampler(served(["secret"]), 1, record_format=record_format)
    how = (
        {"batch_sampler": sampler}
        if record_format == "dict"
        else {"sampler": sampler, "batch_size": None}
    )
    dataset = RecordDataset(fetch="path", on_error="skip")
    with pytest.raises(Exception, match="is from the web"):
        next(iter(DataLoader(dataset, num_workers=1, **how)))


@FORMATS
def test_prefixes_and_remap_offer_a_folder_and_no_more(served, http, record_format):
    options = {"record_format": record_format}
    assert fetched(served("a"), prefixes={"path": "media/"}, **options) == b"picture"
    assert fetched(served("s3://b/a"), {"s3://b/": "media"}, **options) == b"picture"
    assert fetched(served(f"{http.url}/media/a"), **options) == b"picture"
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(served("../secret"), prefixes={"path": "media/"}, **options)
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(served("s3://b/../secret"), {"s3://b/": "media/"}, **options)


def test_a_folder_does_not_offer_those_whose_names_begin_alike(served, tmp_path):
    (tmp_path / "media2").mkdir()
    (tmp_path / "media2/a1").write_text("other")
    assert fetched(served("/a"), prefixes={"path": "media"}) == b"picture"
    assert fetched(served("1"), prefixes={"path": "media2/a"}) == b"other"
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(served("2/a1"), prefixes={"path": "media"})
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(served("s3://b2/a1"), {"s3://b": tmp_path / "media"})


def test_an_escaped_step_up_is_one_too(served, tmp_path):
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(served("%2E%2E/secret"), prefixes={"path": f"file://{tmp_path}/media/"})


def test_a_manifest_on_the_web_is_no_different_and_a_local_one_is_trusted(served, tmp_path, http):
    (tmp_path / "a.jsonl").write_text(json.dumps({"path": "secret"}))
    assert fetched("a.jsonl") == b"secret"
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(f"{http.url}/a.jsonl")


@pytest.mark.cloud
def test_so_is_an_index_on_the_hub(served, hub, tmp_path):
    served("secret")
    repository = hub.create()
    repository.push(tmp_path)
    with pytest.raises(ArgumentError, match="is from the web"):
        fetched(f"{repository.url}/index")


def test_items_are_plain_dicts(served):
    assert type(RecordDataset()[Index.open(served("a"))[0]]) is dict
