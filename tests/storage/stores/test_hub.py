"""huggingface_hub, against a mock of the Hub."""

import itertools
import pickle
import time
import uuid

import pytest
from torch.utils.data import DataLoader

from mlindex import (
    ArgumentError,
    Index,
    ManifestError,
    MultiLevelBatchSampler,
    NotFoundError,
    ReadOptions,
    RecordDataset,
    StorageError,
    build_index,
)
from mlindex.storage import Location
from tests.storage.mocks.wire import failing

pytestmark = pytest.mark.cloud

ROWS = [{"id": n, "text": uuid.UUID(int=n**13 % 2**128).hex} for n in range(4000)]


def lines(*numbers):
    return b"".join(b'{"n": %d}\n' % number for number in numbers)


@pytest.fixture
def published(hub, tmp_path):
    """A repository that holds an index of ROWS."""
    build_index(ROWS, tmp_path / "index", block_rows=50)
    repository = hub.create()
    repository.push(tmp_path)
    return repository


def test_the_mock_answers_the_hub_s_own_file_system(hub):
    from huggingface_hub import HfFileSystem

    files, repository = {f"a/{n}": b"%d" % n * 100 * n for n in range(9)}, hub.create()
    repository.push(files)
    fs = HfFileSystem()
    assert {p.split("/", 3)[3]: fs.cat_file(p) for p in fs.find(repository.url)} == files


def test_an_epoch_moves_the_index_once_and_hardly_counts_against_the_limit(hub, published):
    read = ReadOptions(lanes=4)
    sampler = MultiLevelBatchSampler(f"{published.url}/index", 50, endless=False, read=read)
    assert sorted(record["id"] for batch in sampler for record in batch) == list(range(len(ROWS)))
    stored = published.commits[published.branches["main"]]
    moved = sum(request.sent for request in hub.requests + hub.cdn.requests)
    assert moved < 1.2 * sum(map(len, stored.values()))
    assert len(hub.requests) <= 2 * len(stored) < len(hub.cdn.requests) / 4


def test_a_link_that_has_expired_is_asked_for_again(hub, published):
    index = Index.open(f"{published.url}/index")
    assert index[100] == ROWS[100]
    hub.cdn.links.clear()
    assert (index[1000], index[2000]) == (ROWS[1000], ROWS[2000])
    assert [request.status for request in hub.cdn.requests].count(403) == 1


def test_an_open_index_stays_at_its_commit(hub, published, tmp_path):
    url = f"{published.url}/index"
    index, first = Index.open(url), published.branches["main"]
    published.branches.clear()  # The next commit has none of the old files.
    build_index(ROWS[:1], tmp_path / "new/index")
    published.push(tmp_path / "new")
    assert list(index) == list(pickle.loads(pickle.dumps(index))) == ROWS
    assert (len(Index.open(url)), len(Index.open(f"{published.url}@{first}/index"))) == (1, 4000)


def test_a_build_reads_one_commit_while_the_branch_moves(hub, tmp_path):
    repository = hub.create()
    names, numbers = [f"{n}.jsonl" for n in range(10)], itertools.count()

    def push_before_each_answer(request):
        repository.push(dict.fromkeys(names, lines(next(numbers))))

    hub.intercept = push_before_each_answer
    index = build_index([f"{repository.url}/{name}" for name in names], tmp_path, copies="add")
    assert list(index) == [index[0]] * 10
    assert sum("/revision/" in request.path for request in hub.requests) < 5


def test_an_append_sees_new_files_and_changed_ones(hub, tmp_path):
    repository = hub.create()
    repository.push({"data/0.jsonl": lines(0)})
    build_index(f"{repository.url}/data", tmp_path)
    repository.push({"data/1.jsonl": lines(1)})
    assert list(build_index(f"{repository.url}/data", tmp_path, append=True)) == [
        {"n": 0},
        {"n": 1},
    ]
    repository.push({"data/0.jsonl": lines(9)})  # Of the same size.
    with pytest.raises(ManifestError, match=r"0\.jsonl has changed"):
        build_index(f"{repository.url}/data", tmp_path, append=True)


def test_train_and_test_files_become_splits(hub, tmp_path):
    repository = hub.create()
    names = ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", "README.md")
    repository.push({name: lines(n) for n, name in enumerate(names)})
    assert build_index(repository.url, tmp_path).splits == {"train": 1, "test": 1}


@pytest.mark.parametrize("spelling", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_a_revision_may_have_slashes(hub, spelling):
    repository = hub.create()
    repository.push({"a b/c#é.txt": b"text"}, "refs/convert/parquet")
    (file,) = Location.of(f"{repository.url}@{spelling}/*/*.txt").glob()
    assert str(file.location) == f"{repository.url}@{spelling}/a b/c#é.txt"
    assert file.location.read() == b"text"


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("options", [{}, {"token": "hf_of_another"}])
def test_a_gated_or_private_repository_says_at_once_to_log_in(hub, tmp_path, gated, options):
    repository = hub.create(token="hf_right", gated=gated)
    repository.push({"a.jsonl": lines(1)})
    with pytest.raises(StorageError, match="Log in with `hf auth login` or set HF_TOKEN"):
        build_index(f"{repository.url}/a.jsonl", tmp_path, storage_options=options)
    # One is for the file's digest, and one for its records. Neither is tried again.
    assert sum(request.status >= 400 for request in hub.requests) <= 2


def test_a_token_is_found_as_usual_and_never_reaches_the_cdn(hub, published, monkeypatch):
    published.token = "hf_right"
    with pytest.raises(StorageError, match="Log in"):
        Index.open(f"{published.url}/index")
    monkeypatch.setenv("HF_TOKEN", "hf_right")  # As after a login in a notebook.
    index = Index.open(f"{published.url}/index")
    assert (index[0], index[1000]) == (ROWS[0], ROWS[1000])
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}


@pytest.mark.parametrize("part", ["/revision/", "/resolve/"])
def test_a_429_is_waited_out(hub, published, part):
    limited = (429, {"RateLimit": '"resolvers";r=0;t=1'}, b"")
    hub.intercept, began = failing(lambda request: part in request.path, limited), time.monotonic()
    assert len(Index.open(f"{published.url}/index")) == len(ROWS)
    assert time.monotonic() - began >= 1
    assert [request.status for request in hub.requests].count(429) == 1


def test_what_cannot_work_is_refused_before_anything_is_written(hub, tmp_path):
    repository = hub.create()
    with pytest.raises(StorageError, match="upload that folder with `hf upload`"):
        build_index(ROWS, f"{repository.url}/index")
    with pytest.raises(StorageError, match="has no revision 'v2'"):
        Index.open(f"{repository.url}@v2/index")
    with pytest.raises(ArgumentError, match="Expected hf://datasets/OWNER/NAME"):
        build_index("hf://datasets/name", tmp_path)
    assert {request.method for request in hub.requests} == {"GET"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_and_epochs_share_each_file_s_link(hub):
    repository, data = hub.create(), bytes(range(256)) * 4
    repository.push({f"{n}.tar": data for n in range(3)})
    batches = [[{"path": f"{repository.url}/{n}.tar#bytes=5-6"}] for n in range(3)]

    def resolves_in_an_epoch(batches):
        hub.requests.clear()
        dataset = RecordDataset(fetch="path")
        loader = DataLoader(dataset, batch_sampler=batches, num_workers=2, collate_fn=list)
        assert [record["__bytes__"] for (record,) in loader] == [data[5:7]] * len(batches)
        return sum("/resolve/" in request.path for request in hub.requests)

    assert [resolves_in_an_epoch(batches), resolves_in_an_epoch(batches * 2)] == [3, 0]
    hub.cdn.links.clear()  # They have expired.
    assert [resolves_in_an_epoch(batches), resolves_in_an_epoch(batches * 2)] == [3, 0]


def test_a_saved_link_is_not_used_without_its_token(hub):
    repository = hub.create(token="hf_right", gated=True)
    repository.push({"a.tar": bytes(1000)})
    assert Location.of(f"{repository.url}/a.tar", {"token": "hf_right"}).read_range(1, 1) == b"\0"
    with pytest.raises(StorageError, match="Log in"):
        Location.of(f"{repository.url}/a.tar").read_range(1, 1)


def test_braces_cost_a_listing_and_not_a_call_for_each_name(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.storage.mocks.hub.PAGE_ENTRIES", 1000)
    repository = hub.create()
    repository.push({f"data/{n:02}.jsonl": lines(n) for n in range(40)})
    index = build_index(f"{repository.url}/data/{{00..39}}.jsonl", tmp_path)
    assert [record["n"] for record in index] == list(range(40))
    assert sum(request.path.startswith("/api/") for request in hub.requests) <= 8
    with pytest.raises(NotFoundError, match=r"40\.jsonl"):
        build_index(f"{repository.url}/data/{{00..40}}.jsonl", tmp_path / "other")
