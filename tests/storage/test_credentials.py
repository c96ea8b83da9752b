"""Credentials go only where their owner meant them to."""

import contextlib
import json
import pickle

import pytest

from mlindex import ArgumentError, Index, Loader, MultiLevelBatchSampler, RecordDataset, build_index
from mlindex.storage import Location
from tests import servers
from tests.commands import mlindex
from tests.storage.mocks.wire import Handler

SECRET = {"headers": {"X-Api-Key": "secret"}}


class Site(Handler):
    def respond(self):
        return (302, {"Location": self.query["to"]}, b"") if self.query else self.ranged(b"data")


@pytest.fixture
def sites():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(servers.http_server(".", Site)) for _ in range(2)]


def fetch(dataset, *urls):
    assert {item["__bytes__"] for item in dataset.__getitems__([{"url": u} for u in urls])} == {
        b"data"
    }


def heard(site, header="X-Api-Key"):
    return {request.path: request.headers[header] for request in site.requests}


def test_options_go_to_the_urls_that_begin_with_their_key(sites):
    own, other = sites
    options = {
        f"{own.url}/private/": {"headers": {"X-Api-Key": "private"}},
        own.url: SECRET,
        other.url[:-1]: SECRET,  # Another port, though the text begins alike.
    }
    dataset = RecordDataset(fetch="url", storage_options=options)
    fetch(dataset, f"{own.url}/a", f"{own.url}/private/b", f"{other.url}/c")
    assert (heard(own), heard(other)) == ({"/a": "secret", "/private/b": "private"}, {"/c": None})


def test_an_index_takes_keyed_options_too(store):
    options = {"s3://another/": {"anon": True}, f"{store.url}/": store.options}
    build_index([{"n": 1}], store.url, storage_options=options)
    assert list(Index.open(store.url, options)) == [{"n": 1}]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "options", [SECRET, {"http": SECRET}, {"client_kwargs": SECRET}, {"cookies": {"id": "secret"}}]
)
def test_credentials_that_name_no_host_serve_one(sites, options, on_error):
    own, other = sites
    dataset = RecordDataset(fetch="url", storage_options=options, on_error=on_error)
    fetch(dataset, f"{own.url}/a")
    assert "secret" in str(own.requests[0].headers)
    with pytest.raises(ArgumentError, match="name no host") as caught:
        fetch(dataset, f"{own.url}/a", f"{other.url}/b?token=secret")
    assert (len(own.requests), other.requests, "secret" in str(caught.value)) == (1, [], False)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_loader_s_workers_do_not_each_serve_a_host(sites, tmp_path):
    index = build_index([{"url": f"{site.url}/a"} for site in sites], tmp_path / "index")
    sampler = MultiLevelBatchSampler(index, 1, shuffle=False, endless=False)
    dataset = RecordDataset(fetch="url", storage_options=SECRET)
    with pytest.raises(ArgumentError, match="name no host"):
        list(Loader(sampler, dataset, num_workers=2))
    assert sites[1].requests == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_plain_data_loader_s_workers_do_not_each_serve_a_host(sites, tmp_path):
    from torch.utils.data import DataLoader

    index = build_index([{"url": f"{site.url}/a"} for site in sites], tmp_path / "index")
    sampler = MultiLevelBatchSampler(index, 1, shuffle=False, endless=False)
    dataset = RecordDataset(fetch="url", storage_options=SECRET)
    with pytest.raises(ArgumentError, match="name no host"):
        list(DataLoader(dataset, batch_sampler=sampler, num_workers=2))
    assert [] in (site.requests for site in sites)


def test_a_pickled_copy_serves_the_host_that_the_original_does(sites):
    dataset = RecordDataset(fetch="url", storage_options=SECRET)
    copy = pickle.loads(pickle.dumps(dataset))
    fetch(dataset, f"{sites[0].url}/a")
    with pytest.raises(ArgumentError, match="name no host"):
        fetch(copy, f"{sites[1].url}/a")
    assert sites[1].requests == []


@pytest.mark.parametrize("path", ["a", "a#bytes=0-1"])
def test_checking_media_keeps_the_index_s_key_and_the_advice_works(sites, http, tmp_path, path):
    other = sites[0]
    build_index([{"path": f"{other.url}/{path}"}], tmp_path / "index")
    command = ("verify", f"{http.url}/index", "--media", "--storage-option")
    stopped = mlindex(*command, f"headers={json.dumps(SECRET['headers'])}")
    assert (stopped.status, "name no host" in stopped.err, other.requests) == (1, True, [])
    assert mlindex(*command, f"{http.url}/={json.dumps(SECRET)}").status == 0
    assert heard(other) == {"/a": None}


def test_a_second_host_is_not_skipped_when_files_are_fetched_lazily(sites):
    dataset = RecordDataset(fetch="url", fetch_as="file", storage_options=SECRET, on_error="skip")
    with pytest.raises(ArgumentError, match="name no host"):
        dataset.__getitems__([{"url": f"{site.url}/a"} for site in sites])
    assert sites[1].requests == []


@pytest.mark.parametrize(
    ("options", "header"),
    [({"headers": {"User-Agent": "secret"}}, "User-Agent"), ({"http://": SECRET}, "X-Api-Key")],
)
def test_what_is_harmless_or_meant_for_every_host_goes_to_all(sites, options, header):
    fetch(RecordDataset(fetch="url", storage_options=options), *(f"{s.url}/a" for s in sites))
    assert [heard(site, header) for site in sites] == [{"/a": "secret"}] * 2


@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize("request_of", [Location.read, Location.info])
def test_no_credential_follows_a_redirect_to_another_origin(sites, in_session, request_of):
    own, other = sites
    headers = {"X-Api-Key": "secret", "Authorization": "secret", "User-Agent": "ours"}
    options = {"headers": headers, "cookies": {"id": "secret"}}
    options = {"client_kwargs": options} if in_session else options
    request_of(Location.of(f"{own.url}/a?to=/b?to={other.url}/c", options))
    assert [str(request.headers).count("secret") for request in own.requests] == [3, 3]
    assert "secret" not in str(other.requests[0].headers)
    assert heard(other, "User-Agent") == {"/c": "ours"}
