import atexit
import os
import uuid
from dataclasses import dataclass, field

import pytest
from hypothesis import settings

from tests import servers
from tests.storage.mocks import hub as hub_mock
from tests.storage.mocks import oss as oss_mock

_HUB = servers.reserved_port()  # Its client reads the address when it is imported.
atexit.register(_HUB.close)

# Clients would otherwise call real services, or find the developer's own credentials. None of these
# changes how a store is read.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_ENDPOINT=f"http://127.0.0.1:{_HUB.getsockname()[1]}",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_TOKEN_PATH=os.devnull,
    AWS_ACCESS_KEY_ID=servers.KEY,
    AWS_SECRET_ACCESS_KEY=servers.SECRET,
    AWS_DEFAULT_REGION="us-east-1",
)
for name in ("RANK", "WORLD_SIZE", "AWS_PROFILE", "AWS_SESSION_TOKEN", "HF_TOKEN"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def moto():
    with servers.moto() as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """For tests marked `cloud`."""
    with servers.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """For tests marked `cloud`."""
    with servers.azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs():
    """For tests marked `cloud`."""
    with servers.gcs() as server:
        yield server


@pytest.fixture(scope="session")
def oss_server():
    with oss_mock.oss() as server:
        yield server


@pytest.fixture
def oss(oss_server):
    """For tests marked `cloud`."""
    oss_server.intercept, oss_server.requests = None, []
    return oss_server


@pytest.fixture(scope="session")
def hub_server():
    port = _HUB.getsockname()[1]
    _HUB.close()
    with hub_mock.hub(port) as server:
        yield server


@pytest.fixture
def hub(hub_server):
    """For tests marked `cloud`. `hub.create()` makes a repository."""
    hub_server.intercept, hub_server.requests, hub_server.cdn.requests = None, [], []
    return hub_server


@pytest.fixture
def http(tmp_path):
    """A request-counting server of `tmp_path`."""
    with servers.http_server(tmp_path) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def small_tasks(monkeypatch):
    """Makes a few thousand records as much work to divide as many gigabytes."""
    monkeypatch.setattr("mlindex.engine.tasks.TASK_BYTES", 8_000)


@dataclass
class Store:
    """An empty folder."""

    url: str
    options: dict = field(default_factory=dict)


CLOUDS = [
    pytest.param("minio", marks=pytest.mark.cloud),
    pytest.param("azurite", marks=pytest.mark.cloud),
    pytest.param("gcs", marks=pytest.mark.cloud),
    pytest.param("oss", marks=pytest.mark.cloud),
]


@pytest.fixture(params=["disk", "memory", "moto", *CLOUDS])
def store(request, tmp_path):
    """Runs a test on every writable store."""
    if request.param == "disk":
        return Store(str(tmp_path / "store"))
    if request.param == "memory":
        return Store(f"memory://{uuid.uuid4().hex}")
    server = request.getfixturevalue(request.param)
    return Store(f"{server.url}/{uuid.uuid4().hex}", server.options)
