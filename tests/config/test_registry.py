import pickle

import pytest
import torch
import yaml

import mlindex
from mlindex import (
    SAMPLERS,
    ArgumentError,
    BaseSampler,
    MlindexWarning,
    MultiLevelBatchSamplerMultiSource,
    ReadOptions,
    build_index,
    dict_to_yaml,
)
from tests.scepter.files import lines, multi_source, records, take, write

EXPORTED = {
    name: value
    for name in mlindex.__all__
    if isinstance(value := getattr(mlindex, name), type)
    and issubclass(value, BaseSampler)
    and value is not BaseSampler
}


@pytest.fixture
def plain(tmp_path):
    return {"NAME": "MultiLevelBatchSampler", "INDEX_FILE": write(tmp_path / "a", lines("a", 40))}


@pytest.fixture
def counting(monkeypatch):
    monkeypatch.setattr(SAMPLERS, "class_map", dict(SAMPLERS.class_map))

    @SAMPLERS.register_class()
    class Counting(BaseSampler):
        def __init__(self, cfg, logger):
            super().__init__(cfg, logger)

        def __iter__(self):
            yield [self.cfg.START] * self.batch_size

        def __len__(self):
            return 1

    return Counting


def mixture(*blocks, **keys):
    return {"NAME": "MixtureOfSamplers", "SUB_SAMPLERS": [{"PROB": 1} | b for b in blocks], **keys}


def test_every_exported_sampler_is_registered():
    assert SAMPLERS.class_map == EXPORTED


@pytest.mark.parametrize("name", EXPORTED)
def test_a_template_describes_every_key_and_builds_once_it_is_filled(tmp_path, name):
    kind = EXPORTED[name]
    assert all(key.isupper() and item["description"] for key, item in kind.para_dict.items())
    manifest = write(tmp_path / "a.csv", ["path,width,height", "a.jpg,3,4"])
    blanks = {
        "INDEX_FILE": manifest,
        "DATA_FILE": manifest,
        "BATCH_SIZE": 2,
        "DATASET": range(5),
        "NUM_SAMPLES": 5,
        "TOTAL_SIZE": 5,
        "SAMPLE_RATE": 0.5,
        "SUB_SAMPLERS": [{"NAME": "LoopSampler"}],
    }
    template = write(tmp_path / "template.yaml", [kind.get_config_template()])
    sampler = SAMPLERS.build(template, **{k: v for k, v in blanks.items() if k in kind.para_dict})
    assert type(sampler) is kind
    assert len(take(pickle.loads(pickle.dumps(sampler)), 2)) == 2


@pytest.mark.filterwarnings("ignore:.*the stage for step 5 begins")
def test_our_own_options_are_keys(tmp_path):
    index = build_index({"a": [{"n": 1}] * 9, "b": [{"n": 2}] * 9}, tmp_path / "index")
    options = {"probabilities": {0: {"a": 1}, 5: {"a": 1, "b": 3}}, "mix": "record", "seed": 3}
    cfg = {key.upper(): value for key, value in options.items()}
    cfg |= {"NAME": "MultiLevelBatchSamplerMultiSource", "READ": {"LANES": 2}, "INDEX_FILE": index}
    direct = MultiLevelBatchSamplerMultiSource(index, 4, read=ReadOptions(lanes=2), **options)
    assert take(SAMPLERS.build(cfg, batch_size=4), 30) == take(direct, 30)


def test_scepters_weights_multiply_totals(tmp_path):
    cfg = {"NAME": "MultiLevelBatchSamplerMultiSource", "INDEX_FILE": multi_source(tmp_path, 1)}
    sampler = SAMPLERS.build(cfg | {"SUB_DATA_WEIGHTS": {"dogs": 3}, "BATCH_SIZE": 1})
    assert sum(record["__source__"] == "dogs" for record in records(sampler, 1024)) == 512


def test_batch_size_seed_and_overrides_reach_nested_sub_samplers(plain):
    inner = mixture(plain, plain | {"BATCH_SIZE": 2}, {"NAME": "LoopSampler"})
    data = {"NAME": "SomeDataset", "BATCH_SIZE": 6, "SAMPLER": mixture(inner, SEED=5)}
    built = SAMPLERS.build(data, rank=1, num_replicas=2, with_ids=True).samplers[0].samplers
    assert [(s.batch_size, s.seed, s.rank) for s in built] == [(6, 5, 1), (2, 5, 1), (6, 5, 1)]
    assert "__row__" in records(built[0], 1)[0]
    built = SAMPLERS.build(data, BATCH_SIZE=3).samplers[0].samplers
    assert [sampler.batch_size for sampler in built] == [3, 3, 3]
    assert data["SAMPLER"]["SUB_SAMPLERS"][0]["SUB_SAMPLERS"][0] == plain | {"PROB": 1}


def test_a_users_class_is_built_and_mixed(plain, counting, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    cfg = mixture(plain, {"NAME": "Counting", "START": 7}, BATCH_SIZE=3, SEED=4)
    mixed = SAMPLERS.build(cfg, "logger")
    own = mixed.samplers[1]
    assert isinstance(own, torch.utils.data.Sampler)
    assert (own.seed, own.batch_size, own.rank, own.logger) == (4, 3, 1, "logger")
    assert take(mixed, 1024).count([7, 7, 7]) == 512


def test_a_users_cfg_works_as_scepters(counting):
    cfg = SAMPLERS.build({"NAME": "Counting", "A": {"B": [{"C": 1}]}}, start=2).cfg
    assert (cfg.START, cfg.A.B[0].C, cfg.get("X", 3)) == (2, 1, 3)
    assert (cfg.have("A"), cfg.have("X")) == (True, False)
    assert cfg.A.get_lowercase_dict() == {"b": [{"C": 1}]}
    with pytest.raises(AttributeError, match="Did you mean 'START'"):
        _ = cfg.STRAT


def test_a_users_para_dict_guards_its_keys(counting):
    counting.para_dict = {"START": {"value": 0, "description": "The first."}}
    assert yaml.safe_load(counting.get_config_template())["SAMPLERS"]["START"] == 0
    with pytest.raises(ArgumentError, match="Did you mean 'START'"):
        SAMPLERS.build({"NAME": "Counting", "STRAT": 1})
    with pytest.warns(MlindexWarning, match="was the name of"):
        SAMPLERS.register_class("LoopSampler")(counting)


@pytest.mark.parametrize(
    ("change", "overrides", "cause"),
    [
        ({"NAME": "MultiLevelSampler"}, {}, "Did you mean 'MultiLevelBatchSampler'"),
        ({"FEILDS": ["a"]}, {}, "Did you mean 'FIELDS'"),
        ({"delimiter": ","}, {}, "Did you mean 'DELIMITER'"),
        ({}, {"batchsize": 2}, "Did you mean 'BATCH_SIZE'"),
        ({"READ": {"LANE": 1}}, {}, "Did you mean 'LANES'"),
        ({"INDEX_FILE": None}, {}, "needs INDEX_FILE"),
        ({"NAME": None}, {}, "needs a NAME"),
        ({"SHUFFLE": "no"}, {}, "true or false"),
    ],
)
def test_a_mistake_is_named(plain, change, overrides, cause):
    for cfg in (plain | change, mixture(plain | change)):
        with pytest.raises(ArgumentError, match=cause):
            SAMPLERS.build(cfg | {"BATCH_SIZE": 2}, **overrides)


def test_a_missing_prob_is_never_silent():
    loop, unshared = {"NAME": "LoopSampler"}, {"NAME": "LoopSampler", "PROB": None}
    with pytest.raises(ArgumentError, match="needs PROB"):
        SAMPLERS.build(mixture(unshared, unshared))
    with pytest.raises(ArgumentError, match="give it PROB: 0"):
        SAMPLERS.build(mixture(loop, unshared))


def test_a_dataset_is_passed_as_it_is():
    dataset = [{"n": n} for n in range(6)]
    data = {"MODE": "train", "NUM_FOLDS": 3, "SAMPLER": {"NAME": "MultiFoldDistributedSampler"}}
    sampler = SAMPLERS.build(data, dataset=dataset)
    assert sampler.dataset is dataset
    assert len(sampler) == 18
    assert SAMPLERS.build(data | {"SAMPLER": {"NAME": "TorchDefault"}}, dataset=dataset).shuffle


def test_a_template_is_yaml_whatever_its_values():
    values = {"A": "#;#", "B": "", "C": [1, "x: y"], "D": "two\nlines", "E": 1e-7, "F": {"k": 1}}
    para = {key: {"value": value, "description": "One\ntwo"} for key, value in values.items()}
    nested = {"G": {"description": "A group.", **para}, "H": [para], "I": {"value": None}}
    text = dict_to_yaml("TOP", "Mine", para | nested, set_name=True)
    assert yaml.safe_load(text) == {"TOP": {"NAME": "Mine", **values, "G": values, "H": [values]}}
