import os
import uuid
from dataclasses import dataclass, field

import pytest
from hypothesis import settings

from tests import servers

# Cloud clients would otherwise probe metadata addresses, or find the developer's own credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    AWS_ACCESS_KEY_ID=servers.KEY,
    AWS_SECRET_ACCESS_KEY=servers.SECRET,
    AWS_DEFAULT_REGION="us-east-1",
)
for name in ("RANK", "WORLD_SIZE", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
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


@pytest.fixture
def http(tmp_path):
    """A request-counting server of `tmp_path`."""
    with servers.http_server(tmp_path) as server:
        yield server


@dataclass
class Store:
    """An empty folder."""

    url: str
    options: dict = field(default_factory=dict)


# The GCS emulator ignores conditions on writes, which a build finds out.
ONE_WRITER = pytest.mark.filterwarnings("ignore:.*one writer at a time")
CLOUDS = [
    pytest.param("minio", marks=pytest.mark.cloud),
    pytest.param("azurite", marks=pytest.mark.cloud),
    pytest.param("gcs", marks=[pytest.mark.cloud, ONE_WRITER]),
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
