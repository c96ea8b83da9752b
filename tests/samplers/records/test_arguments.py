"""Bad arguments fail at construction, and ranks are found as documented."""

import json
import math

import numpy as np
import pytest

from mlindex import (
    ArgumentError,
    FormatVersionError,
    MlindexWarning,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
    build_index,
)
from tests.indexes import write_index
from tests.sampling import take


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    sizes = {"photos": 200, "art": 20, "none": 0, "clips": {"long": 5, "short": 9}}
    return write_index(tmp_path_factory.mktemp("arguments"), sizes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probabilities": {"fotos": 1}}, "Unknown source 'fotos'. Did you mean 'photos'"),
        ({"weights": {"Art": 1}}, "Did you mean 'art'"),
        ({"select_sources": ["arts"]}, "Did you mean 'art'"),
        ({"select_sources": []}, "select_sources is empty"),
        ({"select_sources": "none"}, "No source has both records and a share"),
        ({"probabilities": {"art": -1}}, r"probabilities\['art'\] must be a finite number"),
        ({"weights": {"art": math.nan}}, r"weights\['art'\] must be .* not nan"),
        ({"weights": {"art": math.inf}}, "not inf"),
        ({"probabilities": {"art": "1"}}, "not '1'"),
        ({"probabilities": [0.5, 0.5]}, "must map source names"),
        ({"probabilities": {"art": 0, "photos": 0}}, "share above 0"),
        ({"weights": {"art": 0, "photos": 0, "clips": 0}}, "share above 0"),
        ({"probabilities": {"none": 1, "art": 1}}, "Source 'none' is empty"),
        ({"weights": {"none": 2}}, "Source 'none' is empty"),
        ({"probabilities": {"art": 1}, "temperature": 2}, "only one of"),
        ({"probabilities": {"art": 1}, "select_sources": ["art", "photos"]}, "no probability"),
        ({"probabilities": {5: {"art": 1}}}, "must begin at step 0"),
        ({"probabilities": {0: {"art": 1}, 9: {"art": 0}}}, "from step 9"),
        ({"temperature": 0}, "above 0"),
        ({"mix": "records"}, "Did you mean 'record'"),
        ({"padding": "no"}, "padding must be True or False"),
        ({"endless": False, "temperature": 2}, "excludes temperature"),
        ({"endless": False, "mix": "rank"}, "excludes mix='rank'"),
        ({"endless": "no"}, "True or False"),
        ({"endless": False, "drop_last": True, "batch_size": 500}, "would leave no steps"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, "whole number"),
        ({"batch_size": {"art": 2}}, "no entry for 'photos'"),
        ({"batch_size": {("clips", "lng"): 2}}, "Did you mean 'long'"),
        (
            {"batch_size": {"art": 2, "photos": 3}, "weights": {"clips": 0}, "mix": "record"},
            "one batch_size",
        ),
        ({"rank": 2, "num_replicas": 2}, "rank must be below num_replicas"),
        ({"rank": -1}, "rank must be at least 0"),
        ({"num_replicas": 2}, "nothing says which this is"),
        ({"seed": None}, "seed must be a whole number"),
        ({"columns": ["txt"]}, "Did you mean 'text'"),
        ({"columns": "text"}, "list of names"),
        ({"columns": []}, "each field once"),
        ({"prefixes": {"id": "x"}}, "is not text"),
        ({"record_format": "dicts"}, "Did you mean 'dict'"),
        ({"read": {"lanes": 4}}, "must be a ReadOptions"),
    ],
)
def test_bad_arguments_are_named(index, options, message):
    with pytest.raises(ArgumentError, match=message):
        MultiLevelBatchSamplerMultiSource(index, **{"batch_size": 4, **options})


@pytest.mark.parametrize("options", [{"lanes": 0}, {"memory_bytes": 1e9}, {"timeout": math.nan}])
def test_bad_read_options_are_named(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        ReadOptions(**options)


def test_numpy_numbers_are_numbers(index):
    plain = MultiLevelBatchSamplerMultiSource(index, 4, probabilities={"art": 0.25, "photos": 1})
    shares = {"art": np.float32(0.25), "photos": np.int64(1)}
    sampler = MultiLevelBatchSamplerMultiSource(
        index, np.int64(4), 0, np.int32(8888), probabilities=shares
    )
    assert json.dumps(sampler.state_dict()) == json.dumps(plain.state_dict())


def test_a_missing_or_newer_index_fails_at_construction(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no index at"):
        MultiLevelBatchSampler(tmp_path / "nowhere", 4)
    write_index(tmp_path, {"a": 1})
    root = tmp_path / "index.json"
    root.write_text(json.dumps(json.loads(root.read_text()) | {"format_version": 99}))
    with pytest.raises(FormatVersionError, match=r"format version 99.*Upgrade"):
        MultiLevelBatchSampler(tmp_path, 4)


def test_record_mixing_needs_common_fields(tmp_path):
    index = build_index({"a": [{"x": 1, "y": 2}], "b": [{"x": 1.5, "z": 3}]}, tmp_path)
    with pytest.raises(ArgumentError, match=r"differ in \['y', 'z'\]"):
        MultiLevelBatchSamplerMultiSource(index, 64, mix="record")
    options = {"mix": "record", "columns": ["x"]}
    (batch,) = take(MultiLevelBatchSamplerMultiSource(index, 64, **options), 1)
    assert {record["x"] for record in batch} == {1, 1.5}
    with pytest.raises(ArgumentError, match=r"differ in \['x'\]"):
        MultiLevelBatchSamplerMultiSource(index, 64, record_format="arrow", **options)


def test_drop_last_warns_of_a_partition_that_it_drops_whole(index):
    with pytest.warns(MlindexWarning, match="'clips/long' has 5 records"):
        MultiLevelBatchSampler(index, 8, endless=False, drop_last=True)


@pytest.fixture
def launcher(monkeypatch):
    def launch(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch


def test_the_environment_gives_ranks_and_arguments_win(index, launcher):
    explicit = take(MultiLevelBatchSampler(index, 4, 2, num_replicas=3), 5)
    launcher(RANK=2, WORLD_SIZE=3)
    assert take(MultiLevelBatchSampler(index, 4), 5) == explicit
    assert take(MultiLevelBatchSampler(index, 4, rank=2), 5) == explicit
    launcher(RANK=5, WORLD_SIZE=6)
    assert take(MultiLevelBatchSampler(index, 4, 2, num_replicas=3), 5) == explicit


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"RANK": 3, "WORLD_SIZE": 4}, {"rank": 1}, "rank is 1, but the environment says 3"),
        ({"RANK": 3, "WORLD_SIZE": 4}, {"num_replicas": 2}, "num_replicas is 2, but"),
        ({"RANK": 4, "WORLD_SIZE": 4}, {}, "only 4 ranks"),
        ({"WORLD_SIZE": 4}, {}, "nothing says which this is"),
        ({"RANK": "one", "WORLD_SIZE": 4}, {}, "RANK is 'one'"),
    ],
)
def test_ranks_that_disagree_are_refused(index, launcher, variables, options, message):
    launcher(**variables)
    with pytest.raises(ArgumentError, match=message):
        MultiLevelBatchSampler(index, 4, **options)


def test_a_group_that_appears_before_the_first_batch_is_refused(index, launcher):
    batches = iter(MultiLevelBatchSampler(index, 4))
    launcher(RANK=0, WORLD_SIZE=2)
    with pytest.raises(ArgumentError, match="made as rank 0 of 1"):
        next(batches)


def test_a_rank_without_a_world_size_gets_its_own_whole_stream(index):
    with pytest.warns(MlindexWarning, match="may overlap") as caught:
        samplers = [MultiLevelBatchSampler(index, 4, rank, endless=False) for rank in range(3)]
    assert {warning.filename for warning in caught} == {__file__}
    epochs = [tuple(record["text"] for batch in s for record in batch) for s in samplers]
    assert len(set(epochs)) == 3
    assert {len(set(epoch)) for epoch in epochs} == {len(index)}
