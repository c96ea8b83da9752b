"""MinIO on loopback. Its data stays in the work folder, so that each upload is made once."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import s3fs
from contender import Stored
from workspace import CHECKOUT, MeasurementError, Workspace, files_in, say, warm

sys.path.append(str(CHECKOUT))

from tests import servers

NAME = "bucket"


def client_settings(endpoint: str) -> dict[str, str]:
    """The environment in which every contender's S3 client goes to `endpoint` and nowhere else."""
    return {
        "AWS_ACCESS_KEY_ID": servers.KEY,
        "AWS_SECRET_ACCESS_KEY": servers.SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT_URL": endpoint,
    }


class Bucket:
    """Holds the stored forms of one workload at one size."""

    def __init__(self, work: Workspace, size: int, folder: Path, port: int) -> None:
        self.work, self.size, self.folder, self.port = work, size, folder, port
        self.endpoint = f"http://127.0.0.1:{port}"
        self.files = s3fs.S3FileSystem(**servers.S3(self.endpoint).options)
        self.files.makedirs(NAME, exist_ok=True)

    def url(self, stored: Stored) -> str:
        """Where `stored` is, once it has been put there."""
        url, stamp = f"s3://{NAME}/{stored.name}", self.folder / f"{stored.name}.done"
        version = self.work.version(stored)
        if not stamp.exists() or stamp.read_text() != version:
            say(f"Preparing {url}")
            stamp.unlink(missing_ok=True)
            if self.files.exists(url):
                self.files.rm(url, recursive=True)
            if stored.in_bucket:
                settings = client_settings(self.endpoint)
                self.work.call(stored, stored.write, self.url(stored.source), url, env=settings)
            else:
                # One at a time: on a busy machine, parts that wait for a connection time out.
                folder = self.work.data(stored, self.size)
                for file in files_in(folder):
                    self.files.put_file(
                        file, f"{url}/{file.relative_to(folder)}", max_concurrency=1
                    )
            stamp.write_text(version)
        return url

    def warm(self, stored: Stored) -> None:
        for each in [stored, stored.source] if stored.in_bucket else [stored]:
            warm(files_in(self.folder / "data" / NAME / each.name))

    def signed(self, url: str, endpoint: str) -> list[str]:
        """URLs at `endpoint` for the objects under `url`."""
        signer = s3fs.S3FileSystem(**servers.S3(endpoint).options)
        return [signer.url(path) for path in sorted(self.files.find(url))]


@contextlib.contextmanager
def serving(work: Workspace, workload: str, size: int) -> Iterator[Bucket]:
    if not shutil.which("minio"):
        raise MeasurementError("`minio` is not on the PATH. conda-forge has it: minio-server.")
    folder, port = work.home(workload, size) / "minio", servers.free_port()
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": servers.KEY,
        "MINIO_ROOT_PASSWORD": servers.SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_API_ODIRECT": "off",  # So that it serves from the page cache.
        "MINIO_SCANNER_SPEED": "slowest",
    }
    command = ["minio", "server", f"{folder}/data", "--address", f"127.0.0.1:{port}", "--quiet"]
    with servers.running(command, port, settings):
        yield Bucket(work, size, folder, port)
