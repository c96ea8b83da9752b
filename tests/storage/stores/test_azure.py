"""adlfs, against Azurite."""

import gzip
import json
import uuid

import pytest

from mlindex import RecordDataset, build_index
from mlindex.storage import Location

pytestmark = pytest.mark.cloud


def test_a_file_with_gzip_encoding_gives_every_record_and_its_content(azurite, tmp_path):
    from azure.storage.blob import BlobClient, ContentSettings

    rows, name = [{"id": n, "text": f"line {n}"} for n in range(20_000)], uuid.uuid4().hex
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    keys, url = azurite.options["connection_string"], f"{azurite.url}/{name}.jsonl"
    with BlobClient.from_connection_string(keys, "bucket", f"{name}.jsonl") as blob:
        settings = ContentSettings(content_encoding="gzip")
        blob.upload_blob(gzip.compress(content), content_settings=settings)
    assert list(build_index(url, tmp_path, shuffle=False, storage_options=azurite.options)) == rows
    dataset = RecordDataset(fetch="path", storage_options=azurite.options)
    assert dataset[{"path": url}]["__bytes__"] == content


def test_a_url_keeps_its_account(azurite, tmp_path):
    """The connection string sends both accounts to the emulator."""
    name = uuid.uuid4().hex
    Location.of(f"{azurite.url}/{name}/a.png", azurite.options).write(b"picture")
    one, other = (f"abfs://bucket@{account}.dfs.core.windows.net/{name}" for account in "ab")
    assert Location.of(one, azurite.options) != Location.of(other, azurite.options)
    build_index(one, tmp_path, storage_options=azurite.options)
    index = build_index(
        [one, other], tmp_path, append=True, copies="add", storage_options=azurite.options
    )
    assert [record["path"] for record in index] == [f"{one}/a.png", f"{other}/a.png"]
