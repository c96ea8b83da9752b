"""RecordDataset: fetching files, and what becomes of those that fail."""

import contextlib
import pickle
import subprocess
import sys
import threading
import traceback

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from mlindex import (
    ArgumentError,
    Loader,
    MissingExtraError,
    MlindexError,
    MultiLevelBatchSampler,
    NotFoundError,
    ReadOptions,
    RecordDataset,
    StorageError,
)
from mlindex.index.columns import Columns
from mlindex.loading.dataset import BYTES
from mlindex.storage import Location
from tests import servers
from tests.indexes import write_index
from tests.sampling import texts
from tests.threads import ends

forks = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*multi-threaded, use of fork"
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The working folder holds the files a, b and c, whose contents are A, B and C."""
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / name).write_text(name.upper())


def records(*paths):
    return [{"path": path} for path in paths]


def arrow(*paths):
    return pa.RecordBatch.from_pylist(records(*paths))


def contents(dataset, *paths):
    return [record["__bytes__"] for record in dataset.__getitems__(records(*paths))]


def test_without_arguments_it_is_a_torch_dataset_that_returns_its_records():
    dataset = RecordDataset()
    assert isinstance(dataset, Dataset)
    assert dataset
    assert dataset[{"id": 1}] == {"id": 1}
    assert dataset.__getitems__([]) == []


def test_it_works_without_torch():
    code = (
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(self, name, *rest):\n"
        "        if name == 'torch': raise ModuleNotFoundError(name=name)\n"
        "sys.meta_path.insert(0, Absent())\n"
        "from mlindex import RecordDataset\n"
        "print(RecordDataset(fetch='path')[{'path': 'a'}]['__bytes__'], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "b'A' False\n"


def test_transform_gets_each_file_from_any_store_and_the_record_is_unchanged(store):
    for name in ("x[1].png", "y z.png", "empty"):
        (Location.of(store.url, store.options) / name).write(name.removeprefix("empty").encode())
    dataset = RecordDataset(dict.popitem, fetch="path", storage_options=store.options)
    batch = records(*(f"{store.url}/{name}" for name in ("y z.png", "x[1].png", "empty")))
    items = pickle.loads(pickle.dumps(dataset)).__getitems__(batch)
    assert items == [("__bytes__", b"y z.png"), ("__bytes__", b"x[1].png"), ("__bytes__", b"")]
    assert all(list(record) == ["path"] for record in batch)


def test_a_batchs_files_are_in_flight_together(tmp_path):
    together = threading.Barrier(12, timeout=20)

    class Handler(servers.FileHandler):
        def do_GET(self):
            together.wait()
            super().do_GET()

    with servers.http_server(tmp_path, Handler) as server:
        dataset = RecordDataset(fetch="path", read=ReadOptions(retries=0))
        found = contents(dataset, *(f"{server.url}/{name}" for name in "cab" * 4))
    assert found == [b"C", b"A", b"B"] * 4


def test_passing_faults_are_retried(http):
    faults = ("5xx", "throttle", "reset", "short")
    with servers.faulty_proxy(http.url, 0.3, faults) as proxy:
        paths = [f"{proxy.url}/{name}" for name in "abc" * 10]
        assert contents(RecordDataset(fetch="path"), *paths) == [b"A", b"B", b"C"] * 10
    assert sum(proxy.made[fault] for fault in faults) > 3


@forks
def test_forked_workers_fetch_after_their_parent_has(moto):
    url = f"{moto.url}/forked"
    Location.of(url, moto.options).write(b"S3")
    dataset = RecordDataset(fetch="path", storage_options=moto.options)
    assert contents(dataset, url) == [b"S3"]
    fork = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    [batch] = DataLoader(dataset, batch_sampler=[records(url, url)], **fork)
    assert batch["__bytes__"] == [b"S3", b"S3"]


def test_options_can_be_given_for_each_protocol(moto, http):
    Location.of(f"{moto.url}/mixed", moto.options).write(b"S3")
    dataset = RecordDataset(fetch="path", storage_options={"s3": moto.options})
    assert contents(dataset, f"{moto.url}/mixed", f"{http.url}/a", "b") == [b"S3", b"A", b"B"]


def test_contents_have_the_shape_of_the_paths():
    found = contents(RecordDataset(fetch="path"), None, ["b", None, "a"], [])
    assert found == [None, [b"B", None, b"A"], []]
    pair = RecordDataset(fetch=["image", "mask"])[{"image": "a", "mask": None, "other": "c"}]
    assert pair["__bytes__"] == {"image": b"A", "mask": None}


def test_an_error_names_the_record():
    dataset = RecordDataset(fetch="path")
    with pytest.raises(NotFoundError, match=r"the record {'path': 'gone'}: .*gone does not exist"):
        contents(dataset, "a", "gone")
    with pytest.raises(NotFoundError, match="row 7 of source 'art'"):
        dataset[{"path": "gone", "__source__": "art", "__row__": 7}]
    for path in ("", 3):
        with pytest.raises(ArgumentError, match=f"{{'path': {path!r}}}: Expected a path"):
            contents(dataset, path)


@forks
@pytest.mark.parametrize("workers", [0, 1])
def test_a_transforms_error_keeps_its_type_and_names_the_record(workers):
    dataset = RecordDataset(lambda record: 1 / record["id"])
    loader = DataLoader(dataset, batch_sampler=[[{"id": 1}, {"id": 0}]], num_workers=workers)
    with pytest.raises(ZeroDivisionError, match=r"While loading the record {'id': 0}"):
        list(loader)


def test_no_credential_reaches_an_error_or_the_log(http, caplog):
    def fail(record):
        raise ValueError(f"cannot decode {record['path']}")

    secret = "hunter2hunter2"
    with servers.faulty_proxy(http.url, 1.0, ["5xx"]) as proxy:
        refused = f"{proxy.url}/a?X-Amz-Signature={secret}"
        with_password = f"{http.url}/gone".replace("://", f"://user:{secret}@")
        options = {"fetch": "path", "read": ReadOptions(retries=0)}
        for path in (refused, with_password):
            with pytest.raises(StorageError) as caught:
                contents(RecordDataset(**options), path)
            assert secret not in "".join(traceback.format_exception(caught.value))
        skipping = RecordDataset(fail, on_error="skip", **options)
        with pytest.raises(MlindexError, match="Every record") as caught:
            contents(skipping, refused, with_password, f"{http.url}/a?sig={secret}")
    assert len(caplog.records) == 3
    assert secret not in caplog.text + str(caught.value)


def test_skip_logs_and_leaves_out_what_cannot_be_read_or_transformed(caplog):
    dataset = RecordDataset(
        lambda r: {b"A": 1, b"C": 3}[r["__bytes__"]], fetch="path", on_error="skip"
    )
    assert dataset.__getitems__(records("a", "gone", "b", ["a", "gone"], "c")) == [1, 3]
    assert dataset.skipped == 3
    assert [message.split(": ")[1:3] for message in caplog.messages] == [
        ["'gone'}", "NotFoundError"],
        ["'b'}", "KeyError"],
        ["['a', 'gone']}", "NotFoundError"],
    ]


def test_skip_keeps_ranks_in_step_when_whole_batches_fail(tmp_path):
    index = write_index(tmp_path / "index", {"a": 24})
    readable = [f"a-{row}" for row in (0, 5, 11, 20)]
    for name in readable:
        (tmp_path / name).touch()
    runs = []
    for rank in range(2):
        sampler = MultiLevelBatchSampler(index, 2, rank, num_replicas=2, endless=False)
        dataset = RecordDataset(fetch="text", on_error="skip", spare=index[0])
        runs.append(list(DataLoader(dataset, batch_sampler=sampler, collate_fn=list)))
    assert [len(run) for run in runs] == [6, 6]
    assert all(runs[0] + runs[1])
    assert sorted(text for batch in runs[0] + runs[1] for text in texts(batch)) == sorted(readable)


def test_the_last_good_record_stands_in_for_a_lost_batch_as_it_came():
    dataset = RecordDataset(lambda r: (1 / r.pop("id"), r), on_error="skip")
    dataset.__getitems__([{"id": 1}, {"id": 2}, {"id": 0}])
    for _ in range(2):
        assert dataset.__getitems__([{"id": 0}, {"id": 0}]) == [(0.5, {"__padding__": True})]


def test_skip_stops_when_nothing_loads(tmp_path):
    dataset = RecordDataset(fetch="path", on_error="skip")
    with pytest.raises(MlindexError, match=r"pass a good record as spare.*gone does not exist"):
        contents(dataset, "gone")
    contents(dataset, "a")
    (tmp_path / "a").unlink()  # As in an outage.
    with pytest.raises(NotFoundError, match="a does not exist"):
        contents(dataset, "gone")


def failing(share, batches, size=10, **options):
    """How many records are skipped, where `share` of each hundred fail."""
    dataset = RecordDataset(lambda r: 1 / r["ok"], on_error="skip", spare={"ok": 1}, **options)
    rows = [{"ok": int(n * 37 % 100 >= 100 * share)} for n in range(batches * size)]
    for first in range(0, len(rows), size):
        dataset.__getitems__(rows[first : first + size])
    return dataset.skipped


def test_skip_stops_once_too_many_of_the_recent_records_have_failed():
    with pytest.raises(MlindexError, match=r"27 of the last 30 .* max_skipped=0.25.*ZeroDivision"):
        failing(0.9, 300)
    with pytest.raises(MlindexError, match="max_skipped"):
        failing(0.3, 300)
    with pytest.raises(MlindexError, match="1 of the last 10 "):
        failing(0.01, 1, max_skipped=0)
    assert failing(0.2, 300) == failing(0.2, 1, size=3000) == 600
    assert failing(0.9, 30, max_skipped=0.95) == 270


@forks
def test_a_loader_judges_the_failures_of_all_its_workers_and_epochs(tmp_path):
    def often_failing(record):
        return 1 / (record["id"] % 5 > 1)

    sampler = MultiLevelBatchSampler(write_index(tmp_path, {"a": 20}), 10, endless=False)
    dataset = RecordDataset(often_failing, on_error="skip", spare={"id": 2})
    loader = Loader(sampler, dataset, num_workers=2, multiprocessing_context="fork")
    for _ in range(3):
        list(loader)
    with pytest.raises(MlindexError, match=r"max_skipped=0.25.*ZeroDivision"):
        list(loader)


@pytest.mark.parametrize(
    ("rows", "bad", "ranks", "stops"),
    [(1, 1, 1, True), (20, 18, 1, True), (11, 11, 2, True), (3, 1, 1, False), (4, 1, 4, False)],
)
def test_a_loader_judges_a_tiny_epoch_by_its_own_records(tmp_path, rows, bad, ranks, stops):
    index = write_index(tmp_path, {"a": rows})
    dataset = RecordDataset(lambda r: 1 / (r["id"] >= bad), on_error="skip", spare={"id": rows})
    for rank in range(ranks):
        options = {"num_replicas": ranks, "endless": False, "padding": False}
        loader = Loader(MultiLevelBatchSampler(index, 1, rank, **options), dataset)
        stop = pytest.raises(MlindexError, match=r"max_skipped=0.25.*ZeroDivision")
        with stop if stops else contextlib.nullcontext():
            assert len(list(loader)) == len(loader)


def test_a_long_good_run_does_not_excuse_an_outage():
    dataset = RecordDataset(lambda r: 1 / r["ok"], on_error="skip")
    dataset.__getitems__([{"ok": 1}] * 50_000)
    for _ in range(2):
        dataset.__getitems__([{"ok": 0}] * 100)
    with pytest.raises(MlindexError, match="300 of the last 1,000"):
        dataset.__getitems__([{"ok": 0}] * 100)


def test_skip_does_not_hide_mistakes(monkeypatch):
    def absent(protocol):
        raise ImportError(protocol)

    dataset = RecordDataset(fetch="path", on_error="skip")
    with pytest.raises(ArgumentError, match=r"field to fetch 'path'. Did you mean 'paths'"):
        dataset.__getitems__([{"path": "a"}, {"paths": "a"}])
    monkeypatch.setattr("fsspec.get_filesystem_class", absent)
    with pytest.raises(MissingExtraError, match="needs ossfs"):
        contents(dataset, "a", "oss://bucket/a")


def test_an_arrow_batch_is_transformed_whole_with_a_column_of_contents():
    dataset = RecordDataset(pa.RecordBatch.to_pydict, fetch="path")
    expected = {"path": ["b", None, "a"], "__bytes__": [b"B", None, b"A"]}
    assert dataset[arrow("b", None, "a")] == dataset.__getitems__(arrow("b", None, "a")) == expected
    assert dataset[arrow(["a", "c"], [])]["__bytes__"] == [[b"A", b"C"], []]
    with pytest.raises(NotFoundError, match=r"{'path': 'gone'}"):
        dataset[arrow("a", "gone")]
    nulls = RecordDataset(fetch=["path"])[arrow("a", None)[1:]]
    assert nulls["__bytes__"].type == pa.struct({"path": pa.large_binary()})


def test_skip_drops_an_arrow_batchs_rows_and_pads_a_lost_one():
    def decode(batch):
        if b"C" in batch["__bytes__"].to_pylist():
            raise ValueError("C is damaged")
        return batch.drop_columns("path").to_pydict()

    dataset = RecordDataset(decode, fetch="path", on_error="skip")
    assert dataset[arrow("gone", "b", "a")] == {"__bytes__": [b"B", b"A"]}
    padding = {"__bytes__": [b"B"], "__padding__": [True]}
    assert dataset[arrow("gone")] == dataset[arrow("c", "c")] == padding
    assert dataset[arrow("a", "c", "gone", "b")] == {"__bytes__": [b"A", b"B"]}
    assert dataset.skipped == 6
    with_spare = RecordDataset(decode, fetch="path", on_error="skip", spare={"path": "b"})
    assert with_spare[arrow("gone")] == padding


def test_skip_keeps_the_right_matrices_of_a_sliced_arrow_batch():
    matrices = pa.array([[[n, n], [n, n]] for n in range(4)], pa.list_(pa.list_(pa.int8(), 2), 2))
    batch = arrow("a", "b", "gone", "c").append_column("matrix", matrices)[1:]
    kept = RecordDataset(fetch="path", on_error="skip")[batch]
    assert kept["matrix"].to_pylist() == [[[1, 1], [1, 1]], [[3, 3], [3, 3]]]


def columns(*paths, array=np.array):
    return Columns(path=list(paths), n=array(range(len(paths))), ids=[array([7])] * len(paths))


def test_a_batch_of_columns_is_fetched_and_transformed_whole():
    dataset = RecordDataset(lambda b: {"n": b["n"] + 1, "data": b["__bytes__"]}, fetch="path")
    batch = columns("b", None, "a")
    item = dataset[batch]
    assert (item["n"].tolist(), item["data"]) == ([1, 2, 3], [b"B", None, b"A"])
    assert isinstance(item, Columns)
    assert list(batch) == ["path", "n", "ids"]
    with pytest.raises(NotFoundError, match="row 5 of source 'art'"):
        dataset[Columns(path=["gone"], __source__=["art"], __row__=np.array([5]))]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("spare", [None, {"path": "b", "n": 1, "ids": [7], "unused": 0}])
def test_skip_keeps_the_keys_and_types_of_columns(array, spare):
    dataset = RecordDataset(fetch="path", on_error="skip", spare=spare)
    short = dataset[columns("gone", "b", "a", array=array)]
    padded = dataset[columns("gone", "gone", array=array)]
    assert (short["n"].tolist(), short["__bytes__"]) == ([1, 2], [b"B", b"A"])
    assert (padded["n"].tolist(), padded["__bytes__"]) == ([1], [b"B"])
    assert (short["__padding__"].tolist(), padded["__padding__"].tolist()) == ([False] * 2, [True])
    assert list(short) == list(padded)
    assert {type(b[name]) for b in (short, padded) for name in ("n", "__padding__")} == {
        type(padded["ids"][0])
    }
    assert dataset.skipped == 3


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_record_that_fails_a_transform_of_columns_costs_only_itself(array, caplog):
    def decode(batch):
        batch["n"] += 10
        for ids in batch["ids"]:
            ids += 1
        return {"n": batch["n"], "ids": batch["ids"], "data": [{b"A": 1}[b] for b in batch[BYTES]]}

    batch = columns(*"abaca", array=array)
    batch["ids"] = [array([7]) for _ in range(5)]
    dataset = RecordDataset(decode, fetch="path", on_error="skip")
    item = dataset[batch]
    assert (item["n"].tolist(), item["data"], dataset.skipped) == ([10, 12, 14], [1] * 3, 2)
    assert [ids.tolist() for ids in item["ids"]] == [[8]] * 3
    assert item["__padding__"].tolist() == [False] * 3
    assert [message.split(": ")[1] for message in caplog.messages] == ["'b'}", "'c'}"]


def test_a_transform_that_fails_only_on_records_together_is_not_skipped():
    dataset = RecordDataset(lambda batch: batch["n"].item(), on_error="skip")
    with pytest.raises(ValueError, match="can be transformed alone"):
        dataset[columns("a", "b")]


def test_positions_are_told_from_records():
    with pytest.raises(ArgumentError, match="Use a sampler of records"):
        RecordDataset(fetch="path", on_error="skip")[np.int64(3)]
    with pytest.raises(TypeError, match="Use a sampler of records"):
        RecordDataset(lambda record: record["caption"])[3]
    with pytest.raises(ArgumentError, match="Use a sampler of records"):
        RecordDataset()[3]
    assert RecordDataset("abcd".__getitem__)[3] == "d"


def test_scepters_lists_are_transformed_but_not_fetched():
    record = ["a", "a prompt", [512, 512], "", ["path", "prompt"]]
    assert RecordDataset(lambda values: values[1]).__getitems__([record]) == ["a prompt"]
    with pytest.raises(ArgumentError, match="fetch needs records that are dicts"):
        RecordDataset(fetch="path", on_error="skip").__getitems__([record])


def test_a_loader_does_not_bypass_a_subclasss_getitem():
    class Lowered(RecordDataset):
        def __getitem__(self, record):
            return super().__getitem__(record)["__bytes__"].lower()

    assert list(DataLoader(Lowered(fetch="path"), batch_sampler=[records("a")])) == [[b"a"]]


def test_a_loader_without_a_sampler_is_told_what_to_do():
    with pytest.raises(TypeError, match=r"DataLoader\(dataset, batch_sampler=sampler\)"):
        next(iter(DataLoader(RecordDataset(), batch_size=2)))


def test_a_failed_batch_leaves_no_thread_retrying(http):
    with servers.faulty_proxy(http.url, 1.0, ["5xx"]) as proxy:
        before = set(threading.enumerate())
        dataset = RecordDataset(fetch="path", read=ReadOptions(retries=1000, deadline=1000))
        with pytest.raises(NotFoundError):
            contents(dataset, "gone", f"{proxy.url}/a")
        for thread in set(threading.enumerate()) - before:
            if thread.name == "mlindex-io":
                assert ends(thread, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "index/"}, "The index goes to the sampler"),
        ({"on_error": "fail"}, "Unknown on_error 'fail'"),
        ({"fetch": True}, "fetch must be"),
        ({"fetch": []}, "fetch must be"),
        ({"fetch": "path", "storage_options": "key=1"}, "must be a dict"),
        ({"storage_options": {"anon": True}}, "Pass fetch"),
        ({"spare": {}}, "only with on_error='skip'"),
        ({"max_skipped": 25}, "a share from 0 to 1"),
        ({"read": 3}, "must be a ReadOptions"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        RecordDataset(**options)
