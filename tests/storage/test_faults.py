"""The retry policy, through a proxy that spoils real requests."""

import itertools
import json
import logging
import signal
import subprocess
import sys
import traceback
import uuid

import pytest

from mlindex import (
    Index,
    MultiLevelBatchSampler,
    ReadOptions,
    StorageError,
    build_index,
    verify_index,
)
from mlindex.storage import Location, RetryPolicy, retry
from mlindex.storage.credentials import redact
from tests import servers
from tests.indexes import write_index

DATA = bytes(range(256)) * 8
SIGNATURE = "X-Amz-Credential=SECRET%2F1&X-Amz-Signature=SECRET2"
MINIO = pytest.param("minio", marks=pytest.mark.cloud)
PATIENT = {"timeout": 0.5, "retries": 30}


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 1e-5)


@pytest.fixture(params=["http", "moto", MINIO])
def remote(request, tmp_path):
    """A proxy, as yet harmless. Its `folder` is also at `direct`, without the proxy."""
    if request.param == "http":
        upstream, direct = request.getfixturevalue("http").url, (str(tmp_path), None)
    else:
        server = request.getfixturevalue(request.param)
        upstream, direct = server.endpoint, (f"{server.url}/{uuid.uuid4().hex}", server.options)
    with servers.faulty_proxy(upstream, 0, checks_uploads=request.param == "minio") as proxy:
        proxy.direct = direct
        proxy.folder = (
            (proxy.url, None)
            if request.param == "http"
            else (direct[0], {**server.options, "endpoint_url": proxy.url})
        )
        yield proxy


def epoch(url, options, **settings):
    read = ReadOptions(lanes=4, concurrency=4, **settings)
    return MultiLevelBatchSampler(url, 16, endless=False, storage_options=options, read=read)


@pytest.mark.parametrize("fault", servers.FAULTS)
@pytest.mark.slow
def test_each_fault_is_outlasted_by_reads_and_writes(remote, fault):
    policy = RetryPolicy(**PATIENT) if fault == "stall" else None
    folder = Location.of(*remote.folder, policy)
    writable = not folder.connection.is_http
    file = folder / "file"
    (file if writable else Location.of(*remote.direct) / "file").write(DATA)
    actions = [
        lambda: file.read_range(100, 900, DATA[100:1000].__eq__) == DATA[100:1000],
        lambda: file.info().size == len(DATA),
    ]
    if writable:
        actions += [
            lambda: (folder / "new").write(DATA) or (folder / "new").read() == DATA,
            lambda: (folder / "new").delete() or not (folder / "new").exists(),
        ]
    if writable and fault != "stall":  # A listing is given many time-outs.
        actions.append(lambda: [found.size for found in folder.files()] == [len(DATA)])
    assert all(action() for action in actions)
    for action in actions:
        remote.script = [fault]
        assert action()
    assert remote.made[fault] == len(actions)


@pytest.mark.slow
def test_an_epoch_through_all_faults_equals_the_clean_one(remote):
    url, options = remote.direct
    write_index(url, {"a": 800}, leaf_blocks=50, fanout=16, options=options)
    sampler = epoch(*remote.folder, **PATIENT)
    remote.rate = 0.2
    assert list(sampler) == list(epoch(url, options))
    assert len(remote.made) > 5


@pytest.mark.parametrize("remote", ["moto", MINIO], indirect=True)
@pytest.mark.slow
def test_a_build_and_an_append_through_faults_land_once(remote):
    url, options = remote.folder
    rows = [{"n": n} for n in range(40)]
    remote.rate, remote.faults = 0.2, [fault for fault in servers.FAULTS if fault != "stall"]
    for append in (False, True):
        build_index(rows, url, append=append, storage_options=options, block_rows=4, leaf_rows=8)
    assert verify_index(url, options).problems == {}
    assert list(Index.open(url, options)) == rows * 2
    assert Index.open(*remote.direct).version == 2
    assert len(remote.made) > 5


@pytest.mark.parametrize("remote", ["http"], indirect=True)
def test_when_retries_run_out_the_file_is_named_and_iterating_again_goes_on(remote):
    url, options = remote.direct
    write_index(url, {"a": 4000}, leaf_blocks=500, options=options)
    sampler, drawn = epoch(*remote.folder, retries=2), []
    batches = iter(sampler)
    drawn += itertools.islice(batches, 2)
    remote.rate, remote.faults = 1, ["5xx"]
    with pytest.raises(StorageError, match=r"Could not read .*leaves/\w+\.arrow in 3 attempts"):
        drawn.extend(batches)
    remote.rate = 0
    assert drawn + list(sampler) == list(epoch(url, options))


@pytest.mark.parametrize("remote", ["http"], indirect=True)
def test_retrying_ends_at_the_deadline_or_on_closing(remote):
    remote.rate, remote.faults = 1, ["stall"]
    file = Location.of(*remote.folder, RetryPolicy(retries=99, timeout=0.2, deadline=0.1)) / "a"
    with pytest.raises(StorageError, match=r"/a\. TimeoutError: no whole answer came in 0\.2 s"):
        file.read()
    file = file.reconnected(RetryPolicy(retries=99, timeout=0.05))
    file.connection.closing.set()
    with pytest.raises(StorageError):
        file.read()
    assert file.traffic.requests == 1


def test_pauses_grow_with_jitter_up_to_a_ceiling(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 1)
    policy = RetryPolicy(retries=2000, deadline=1e12)
    for attempts, ceiling in {1: 1, 2: 2, 4: 8, 5: 10, 2000: 10}.items():
        pauses = {policy.pause(attempts, 0) for _ in range(20)}
        assert ceiling / 2 <= min(pauses) < max(pauses) <= ceiling
    assert policy.pause(2001, 0) is None


@pytest.mark.parametrize("remote", ["moto"], indirect=True)
def test_expired_credentials_are_loaded_again(remote, monkeypatch):
    monkeypatch.setattr("mlindex.storage.store._RENEWAL_SECONDS", 0)
    file = Location.of(f"{remote.folder[0]}/file", {"endpoint_url": remote.url})
    file.write(b"data")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    remote.script = ["expired"]
    assert file.read() == b"data"
    assert "Credential=renewed/" in remote.authorization


@pytest.mark.parametrize("remote", ["http"], indirect=True)
@pytest.mark.parametrize(
    ("reading", "ending"),
    [
        ("mlindex.verify_index(URL)", "ctrl-c"),
        ("next(iter(mlindex.MultiLevelBatchSampler(INDEX, 4)))", "ctrl-c"),
        ("next(iter(mlindex.MultiLevelBatchSampler(INDEX, 4)))", "exit"),
    ],
)
@pytest.mark.slow
def test_a_stall_holds_up_neither_ctrl_c_nor_exit(tmp_path, remote, reading, ending):
    write_index(tmp_path, {"a": 100})
    remote.script, remote.rate, remote.faults = [None, None], 1, ["stall"]
    wait = {
        "ctrl-c": reading,
        "exit": f"threading.Thread(target=lambda: {reading}, daemon=True).start(); input()",
    }
    script = f"""
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
import mlindex
URL = {remote.url!r}
INDEX = mlindex.Index.open(URL)
{wait[ending]}
"""
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            while not remote.stalling.wait(0.1):
                assert process.poll() is None, process.stderr.read()
            if ending == "ctrl-c":
                process.send_signal(signal.SIGINT)
            process.communicate(b"\n", timeout=25)  # Less than one request's time-out.
        finally:
            process.kill()
    assert process.returncode == (-signal.SIGINT if ending == "ctrl-c" else 0)


@pytest.mark.parametrize("remote", ["http"], indirect=True)
def test_a_signed_url_reaches_no_index_state_log_repr_or_error(tmp_path, remote, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n')
    signed = remote.url.replace("://", "://user:SECRET3@") + "/{}?" + SIGNATURE
    build_index(signed.format("a.jsonl"), tmp_path / "index")
    index = Index.open(signed.format("index"))
    sampler = MultiLevelBatchSampler(signed.format("index/index.json"), 1)
    assert next(iter(sampler)) == [{"n": 1}]
    file = Location.of(signed.format("index/index.json"), policy=RetryPolicy(1, 0.2))
    seen = [repr(thing) for thing in (index, sampler, file, file.info(), file.connection)]
    seen += [index.url, json.dumps(sampler.state_dict())]
    seen += [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    for fault in ("5xx", "expired", "reset", "stall", "short"):
        remote.rate, remote.faults = 1, [fault]
        with pytest.raises(StorageError, match=r"index/index\.json in 2 attempts") as caught:
            file.read()
        assert (caught.value.__cause__, caught.value.__context__) == (None, None)
        seen += traceback.format_exception(caught.value)
    assert "SECRET" not in "".join([*seen, caplog.text])


@pytest.mark.parametrize("remote", ["moto"], indirect=True)
def test_keys_reach_no_index_repr_or_error(remote):
    url, options = remote.folder
    Location.of(f"{url}/a.jsonl", options).write(b'{"n": 1}\n')
    index = build_index(f"{url}/a.jsonl", url, storage_options=options)
    folder = Location.of(url, options, RetryPolicy(retries=0))
    seen = [repr(index), repr(folder.connection), *(str(f.location.read()) for f in folder.files())]
    remote.rate, remote.faults = 1, ["5xx"]
    with pytest.raises(StorageError, match="Refused /bucket") as caught:
        (folder / servers.SECRET).write(b"")  # The proxy repeats it, as some servers repeat a key.
    seen.append(str(caught.value).partition("Refused")[2])
    assert not any(secret in "".join(seen) for secret in (servers.KEY, servers.SECRET))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:p@ss@host:80/a@b?sig=1 next", "https://host:80/a@b next"),
        ("url='HTTPS://token@host/a?x=it's'", "url='HTTPS://host/a'"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("sftp://user:pass/word@host/a", "sftp://host/a"),
        ("az://container/a?sv=1&sig=abc", "az://container/a"),
        ("abfs://container@account/a?.csv", "abfs://container@account/a?.csv"),
        ("/data/http:/me:pw@host/a.jpg?key=1 is gone", "/data/http:/host/a.jpg is gone"),
        ("key k3y= and t0ken, region east", "key *** and ***, region east"),
    ],
)
def test_redact_drops_secrets_and_keeps_the_rest(text, expected):
    options = {
        "connection_string": "AccountKey=k3y=;",
        "headers": {"Authorization": "Bearer t0ken"},
    }
    assert redact(text, {**options, "region": "east"}) == expected
