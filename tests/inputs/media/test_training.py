"""From shards in a store to a training loop."""

import io
import json

import pyarrow as pa
import pytest
from PIL import Image

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset, build_index, verify_media
from mlindex.storage import Location
from tests.commands import mlindex
from tests.engine.test_ray import cluster, pytestmark  # noqa: F401
from tests.inputs.media.files import fetched, picture, tar
from tests.inputs.media.test_embedded import parquet

SIZES = [(32, 32), (48, 24), (24, 48)]


def write_shards(folder):
    """Three of img2dataset's, with what it puts beside them. A picture's shade is its key."""
    for shard in range(3):
        content = {}
        for key in range(24 * shard, 24 * shard + 24):
            width, height = SIZES[key % 3]
            details = {"key": f"{key:09}", "caption": "grey", "width": width, "height": height}
            content[f"{key:09}.jpg"] = picture(width, height, shade=key)
            content[f"{key:09}.json"], content[f"{key:09}.txt"] = json.dumps(details), "grey"
        (folder / f"{shard:05}.tar").write(tar(content))
        (folder / f"{shard:05}.parquet").write(parquet(pa.table({"key": ["unused"]})))
        (folder / f"{shard:05}_stats.json").write(b"{}")


def decoded(record):
    image = Image.open(io.BytesIO(record["__bytes__"]))
    assert (image.getpixel((0, 0)), image.width) == (int(record["key"]), record["width"])
    return int(record["key"]), record["__bucket__"]


@pytest.mark.cloud
@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
def test_one_command_takes_shards_to_a_loader_that_resumes_on_other_ranks(minio):
    url, options = f"{minio.url}/img2dataset", minio.options
    write_shards(Location.of(url, options))
    flags = [
        f"--storage-option={name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in options.items()
    ]
    shards, index = f"{url}/{{00000..00002}}.tar", f"{url}.index"
    built = mlindex("build", shards, "-o", index, "--bucket", "aspect", *flags)
    assert built.status == 0, built.err

    def run(ranks, state, steps):
        batches = []
        for rank in range(ranks):
            sampler = MultiLevelBatchSampler(
                index, 6 // ranks, rank, num_replicas=ranks, endless=False, storage_options=options
            )
            dataset = RecordDataset(decoded, fetch="path", storage_options=options)
            loader = Loader(sampler, dataset, num_workers=1, collate_fn=list)
            if state:
                loader.load_state_dict(state)
            batches.append([batch for _, batch in zip(range(steps), loader, strict=False)])
        steps = zip(*batches, strict=True)
        return [sorted(item for batch in step for item in batch) for step in steps], loader

    whole, _ = run(1, None, 12)
    first, loader = run(2, None, 5)
    rest, _ = run(3, loader.state_dict(), 12)
    assert first + rest == whole
    assert sorted(key for step in whole for key, _ in step) == list(range(72))
    assert all(len({bucket for _, bucket in step}) == 1 for step in whole)
    assert verify_media(index, options).records == 72


@pytest.mark.cloud
def test_a_repositorys_parquet_and_tars_are_read_where_they_lie(hub, tmp_path):
    pictures, repository = [picture(shade=n) for n in range(5)], hub.create()
    table = parquet(pa.table({"image": [{"bytes": data, "path": None} for data in pictures]}))
    repository.push(
        {"data/train-00000-of-00001.parquet": table, "0.tar": tar({"a.png": pictures[0]})}
    )
    index = build_index(f"{repository.url}/data", tmp_path / "parquet", media="image")
    assert [record["image"] for record in fetched(index)] == pictures
    [record] = fetched(build_index(f"{repository.url}/*.tar", tmp_path / "tars"))
    assert record["path"] == pictures[0]


@pytest.mark.ray
def test_ray_indexes_and_copies_as_one_machine_does(cluster, tmp_path):  # noqa: F811
    write_shards(Location.of(tmp_path))
    table = pa.table({"image": [picture(shade=n) for n in range(9)]})
    (tmp_path / "images.pq").write_bytes(parquet(table, "zstd"))
    options = {"probe": True, "media": "jpg"}
    indexes = []
    for engine in ({}, {"engine": "ray", "ray_address": cluster}):
        output = tmp_path / f"index-{len(engine)}"
        build_index({"tars": tmp_path / "*.tar"}, output, **options, **engine)
        copying = {"media": "image", "copy_media": tmp_path / "copies", **engine}
        indexes.append(build_index(tmp_path / "images.pq", output, append=True, **copying))
    assert len(indexes[0]) == 81
    assert fetched(indexes[0]) == fetched(indexes[1])
