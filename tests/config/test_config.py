import subprocess
import sys

import pytest

from mlindex import SAMPLERS, ArgumentError, MlindexWarning
from mlindex.config.blocks import arguments_from
from mlindex.samplers.records.opening import open_index_steps
from tests.scepter.files import lines, multi_level, take, write

TRAINING = """
ENV: {SEED: 7}
SOLVER:
  NAME: SomeSolver
  SAMPLE_ARGS: {SAMPLER: ddim}
  EVAL_DATA:
    SAMPLER: {NAME: LoopSampler}
  TRAIN_DATA:
    NAME: SomeDataset
    BATCH_SIZE: 3
    SAMPLER:
      NAME: MixtureOfSamplers
      SUB_SAMPLERS:
        - NAME: MultiLevelBatchSampler
          PROB: 1e-5
          DELIMITER: '#;#'
          INDEX_FILE: ${LISTS}/list.txt
"""


@pytest.fixture
def training(tmp_path, monkeypatch):
    monkeypatch.setenv("LISTS", str(tmp_path))
    write(tmp_path / "list.txt", lines("a", 40))
    return write(tmp_path / "train.yaml", [TRAINING])


def test_a_whole_training_config_gives_its_training_sampler(training):
    child = SAMPLERS.build(training).samplers[0]
    assert (child.seed, child.batch_size, len(child.index)) == (7, 3, 40)


def steps_from(cfg, **overrides):
    return open_index_steps(arguments_from(cfg, **overrides))


def test_the_commands_sampler_draws_what_the_registrys_does(training):
    ranks = {"rank": 1, "num_replicas": 2}
    ours = steps_from(training, seed=None, **ranks)
    assert take(ours.items(0, None), 20) == take(SAMPLERS.build(training, **ranks), 20)


def test_a_config_is_read_without_torch(training):
    code = (
        "import sys; from mlindex.config.blocks import arguments_from;"
        "from mlindex.samplers.records.opening import open_steps;"
        "assert len(next(open_steps(arguments_from(sys.argv[1])).items(0, 1))) == 3;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, training], check=True)


def test_what_is_not_one_sampler_of_an_index_is_refused(tmp_path):
    loop = {"NAME": "LoopSampler"}
    with pytest.raises(ArgumentError, match="sampler of an index"):
        steps_from(loop)
    with pytest.raises(ArgumentError, match="mixes 2 samplers"):
        steps_from({"NAME": "MixtureOfSamplers", "SUB_SAMPLERS": [loop, loop]})
    cfg = {"NAME": "MultiLevelBatchSampler", "INDEX_FILE": multi_level(tmp_path), "BATCH_SIZE": 1}
    with pytest.warns(MlindexWarning), pytest.raises(ArgumentError, match="mlindex build"):
        steps_from(cfg)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("NAME: a\nKEY: [secret", "line 3: this is not YAML"),
        ("NAME: !!python/name:os.getcwd", "not YAML"),
        ("- a", "must hold a mapping"),
        ("", "must hold a mapping"),
        ("_BASE: other.yaml", "_BASE"),
        ("A: &a [*a]", "contains itself"),
        ("A: {SAMPLER: {NAME: x}}\nB: {SAMPLER: {NAME: y}}", "several samplers, in A, B"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, cause):
    with pytest.raises(ArgumentError, match=cause) as error:
        SAMPLERS.build(write(tmp_path / "bad.yaml", [text]))
    assert "[secret" not in str(error.value)


@pytest.mark.parametrize(
    ("block", "ranks", "name", "shuffle"),
    [
        ({"NAME": "SomeDataset", "MODE": "eval"}, 1, "TorchDefault", False),
        ({"MODE": "train", "SAMPLER": {"NAME": None}}, 1, "TorchDefault", True),
        ({"SOLVER": {"TRAIN_DATA": {"MODE": "train"}}}, 2, "DistributedSampler", True),
        ({"MODE": "test", "NUM_FOLDS": 2}, 2, "MultiFoldDistributedSampler", False),
    ],
)
def test_a_data_block_without_a_sampler_gets_scepters_default(block, ranks, name, shuffle):
    sampler = SAMPLERS.build(block, dataset=range(8), rank=0, num_replicas=ranks)
    assert (type(sampler).__name__, sampler.shuffle) == (name, shuffle)
