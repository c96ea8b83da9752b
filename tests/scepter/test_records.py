import pytest
from torch.utils.data import DataLoader

from mlindex import (
    ArgumentError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    RecordDataset,
    build_index,
)
from tests.scepter.files import multi_level, multi_source, records, take, write

KEYS = {
    "fields": ["img_path", "width", "score", "prompt"],
    "delimiter": "#;#",
    "path_prefix": "data",
    "prompt_prefix": "<sce> ",
    "image_size": 1024,
}


def first(path, **options):
    return next(iter(MultiLevelBatchSampler(path, 2, shuffle=False, **options)))


@pytest.fixture
def plain(tmp_path):
    return write(tmp_path / "list.txt", ["a.jpg#;#640#;#1.50#;#a cat", "/b.jpg#;#8#;#2#;#a dog"])


def test_scepters_format_keeps_text_as_written_and_passes_the_prompt_prefix_along(plain):
    names = [*KEYS["fields"], "image_size", "prompt_prefix"]
    assert first(plain, record_format="scepter", **KEYS) == [
        ["data/a.jpg", "640", "1.50", "a cat", [1024, 1024], "<sce> ", names],
        ["/b.jpg", "8", "2", "a dog", [1024, 1024], "<sce> ", names],
    ]


@pytest.mark.filterwarnings("ignore:.*holds no counts")
@pytest.mark.parametrize("level", [1, 2])
def test_scepters_records_pass_through_a_loaders_workers(tmp_path, level):
    path = multi_level(tmp_path, level)
    samplers = [MultiLevelBatchSampler(path, 4, record_format="scepter") for _ in range(2)]
    loader = DataLoader(RecordDataset(), batch_sampler=samplers[0], collate_fn=list, num_workers=1)
    assert take(loader, 5) == take(samplers[1], 5)


def test_dicts_have_types_and_the_prefixes_applied(plain):
    assert first(plain, **KEYS)[0] == {
        "img_path": "data/a.jpg",
        "width": 640,
        "score": 1.5,
        "prompt": "<sce> a cat",
        "image_size": [1024, 1024],
    }


def test_the_oss_prefix_is_joined_once(tmp_path):
    path = write(tmp_path / "list.txt", ["a.jpg,x", "oss://b/c.jpg,y"])
    found = [record["img_path"] for record in first(path, oss_prefix="oss://b")]
    assert found == ["oss://b/a.jpg", "oss://b/c.jpg"]


def test_fields_pick_and_order_those_of_our_own_index(tmp_path):
    index = build_index([{"n": 1, "text": "t", "path": "p"}], tmp_path / "index")
    found = first(index, fields=["path", "n"], path_prefix="d", record_format="scepter")[0]
    assert found == ["d/p", "1", [512, 512], "", ["path", "n", "image_size", "prompt_prefix"]]
    with pytest.raises(ArgumentError, match="Did you mean 'path'"):
        first(index, fields=["paths"])


def test_the_multi_source_format_has_sizes_keys_and_kargs(tmp_path):
    sampler = MultiLevelBatchSamplerMultiSource(
        multi_source(tmp_path, level=1),
        35,
        shuffle=False,
        endless=False,
        record_format="scepter",
        path_prefix="data",
        sub_resolution_map={"SQUARE": [64, 64]},
        kargs={"TASK": "t2i", "UNSET": None, "EMPTY": [], "DOGS": {"TASK": "edit"}},
    )
    found = {record["img_path"]: record for record in records(sampler)}
    assert found["tall/0.jpg"] == {
        "img_path": "tall/0.jpg",
        "prompt": "a tall, number 0",
        "task": "t2i",
        "image_size": [768, 512],
        "data_key": "tall",
        "prefix": "data",
    }
    dog = found["dog/0.jpg"]
    assert (dog["task"], dog["image_size"], dog["data_key"]) == ("edit", [64, 64], "dog")


def test_a_type_without_a_size_is_refused_only_if_it_is_drawn(tmp_path):
    path = multi_source(tmp_path, level=1)
    with pytest.raises(ArgumentError, match="image_type 'square'"):
        MultiLevelBatchSamplerMultiSource(path, 2, record_format="scepter")
    cats = MultiLevelBatchSamplerMultiSource(
        path, 2, record_format="scepter", select_sources="cats"
    )
    assert {record["data_key"] for record in records(cats, 50)} == {"wide", "tall"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image_size": [1, 2, 3]}, "image_size must be"),
        ({"path_prefix": 3}, "path_prefix must be text"),
        ({"kargs": ["a"]}, "kargs must be a mapping"),
        ({"fields": ["a", "b"], "prompt_prefix": "x"}, "prompt_prefix needs a field"),
        ({"record_format": "arrow", "path_prefix": "x"}, "does not apply"),
        ({"record_format": "sceptre"}, "Did you mean 'scepter'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(plain, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        first(plain, **options)
