import pytest

from mlindex import SAMPLERS, ArgumentError, ResolutionBatchSampler, build_index
from tests.scepter.files import records, take, write

FIELDS = ["prompt", "img_path", "width", "height"]
COUNTS = {(500, 500): 1, (1600, 900): 3, (900, 1600): 11, (640, 480): 1000}


@pytest.fixture
def cfg(tmp_path):
    rows = [f"a, b#;#{w}x{h}/{n}.jpg#;#{w}#;#{h}" for (w, h), c in COUNTS.items() for n in range(c)]
    return {
        "NAME": "ResolutionBatchSampler",
        "DATA_FILE": write(tmp_path / "list.txt", rows),
        "FIELDS": FIELDS,
        "DELIMITER": "#;#",
        "MAX_RESO": [512, 512],
        "MIN_BUCKET_RESO": 256,
        "MAX_BUCKET_RESO": 1024,
        "BUCKET_RESO_STEPS": 64,
        "BUCKET_NO_UPSCALE": False,
        "BATCH_SIZE": 10,
    }


def test_an_epoch_has_each_record_once_and_a_batch_has_one_size(cfg):
    batches = list(SAMPLERS.build(cfg, endless=False))
    assert sorted(map(len, batches)) == [1, 1, 3, *[10] * 101]
    assert len({record["img_path"] for batch in batches for record in batch}) == 1015
    assert all(len({tuple(record["image_size"]) for record in batch}) == 1 for batch in batches)
    assert {(r["width"], r["height"]): r["image_size"] for batch in batches for r in batch} == {
        (500, 500): [512, 512],
        (1600, 900): [384, 640],
        (900, 1600): [640, 384],
        (640, 480): [448, 576],
    }


def test_scepters_format_joins_the_prefix_to_img_path(cfg):
    sampler = ResolutionBatchSampler(cfg | {"RECORD_FORMAT": "scepter", "PATH_PREFIX": "d"}, None)
    found = {record[1]: record for record in records(sampler, 200)}["d/640x480/0.jpg"]
    assert found[2:] == ["640", "480", [448, 576], "", [*FIELDS, "image_size", "prompt_prefix"]]


def test_an_index_serves_only_with_the_same_buckets(cfg, tmp_path):
    reading = {"fields": FIELDS, "delimiter": "#;#"}
    index = build_index(cfg["DATA_FILE"], tmp_path / "a", bucket="aspect:512", **reading)
    on_index = take(SAMPLERS.build(cfg, data_file=index.url), 30)
    assert on_index == take(SAMPLERS.build(cfg), 30)
    with pytest.raises(ArgumentError, match="--bucket aspect:768,min=256,max=1024,step=64"):
        SAMPLERS.build(cfg, data_file=index.url, max_reso=768)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"BUCKET_NO_UPSCALE": True}, "not supported"),
        ({"MAX_RESO": "big"}, "MAX_RESO must be"),
        ({"MAX_BUCKET_RESO": 128}, "MAX_BUCKET_RESO must be at least 256"),
        ({"FIELDS": ["a", "b", "w", "h"]}, "need the field 'width'"),
        ({"MAX_RESOS": 1}, "Did you mean 'MAX_RESO'"),
    ],
)
def test_a_bad_key_is_named(cfg, change, cause):
    with pytest.raises(ArgumentError, match=cause):
        ResolutionBatchSampler(cfg | change)
