"""`plan` gives one warning for each kind of fault, and following its remedy removes it."""

import json
import re
import shlex

import pytest
import yaml

from mlindex import build_index
from tests.commands import mlindex
from tests.indexes import write_index
from tests.sampling import on_ranks

SIZES = {
    "big": 5000,
    "tiny one": 30,
    "few": {"a": 2000, "b": 3, "c": 5},
    "many": {str(n): 1 + n % 20 for n in range(300)},
}
PAIR = "--select big --select 'tiny one'"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("advice"), SIZES, run_rows=64).url


def warnings_of(fault, *words):
    return [note for note in mlindex("plan", *words, "--json").json["warnings"] if fault in note]


def remedies(note):
    """The flags of each remedy that `note` offers."""
    found = re.findall(r"[Uu]se ((?:--[\w-]+(?: '[^']*'| \w*=?\d+)? ?)+)", note)
    return [shlex.split(flags) for flags in found]


@pytest.mark.parametrize(
    ("fault", "job", "offered"),
    [
        ("repeated", f"{PAIR} --temperature 9 --batch-size 8 --steps 2000", "max-passes steps"),
        ("repeated", f"{PAIR} --temperature 9 --batch-size 8 --steps 14000", "steps"),
        ("repeated", f"{PAIR} --temperature 9 --batch-size 8 --steps 2048 --mix rank", "steps"),
        (
            "repeated",
            f"{PAIR} --temperature 9 --batch-size 8 --steps 2000 --mix record",
            "max-passes steps",
        ),
        ("smaller", "--select few --batch-size 8 --steps 1024 --mix record", "min-bucket"),
        ("repeated", "--batch-size 8 --steps 99000 --no-endless", "steps"),
        ("smaller", "--select few --batch-size 8 --steps 1024", "min-bucket"),
        ("smaller", "--select many --batch-size 8 --world-size 2 --steps 1024", "min-bucket " * 2),
        ("smaller", f"{PAIR} --batch-size 32 --world-size 2 --steps 1024", "batch-size"),
        (
            "smaller",
            f"{PAIR} --temperature 9 --batch-size 256 --steps 64 --mix record",
            "batch-size",
        ),
        ("never drawn", "--batch-size 1 --steps 1024", "steps"),
        ("never drawn", "--batch-size 1 --steps 50 --start-step 70 --no-endless", "steps"),
        ("lanes need", "--batch-size 8 --steps 1024 --memory-bytes 1000", "memory-bytes"),
        (
            "drop_last",
            f"{PAIR} --batch-size 32 --steps 999 --no-endless --drop-last",
            "no-drop-last",
        ),
    ],
)
def test_following_a_remedy_removes_its_warning(url, fault, job, offered):
    words = [url, *shlex.split(job)]
    (note,) = warnings_of(fault, *words)
    assert [flags[0].removeprefix("--") for flags in remedies(note)] == offered.split()
    for flags in remedies(note):
        assert warnings_of(fault, *words, *flags) == []


def test_a_bucket_to_which_max_passes_leaves_no_record_is_reported(url):
    job = [url, "--select=big", "--select=few", "--batch-size=2", "--steps=1024"]
    facts = mlindex("plan", *job, "--max-passes", "few=0.25", "--json").json
    assert facts["sources"]["few"]["buckets"]["b"]["steps"] == 0
    assert any("Raise --max-passes" in note for note in facts["warnings"])


def test_hundreds_of_length_buckets_give_a_few_warnings(tmp_path):
    records = [{"duration": 0.1 * 1.01**n} for n in range(700) for _ in range(1 + n % 5)]
    build_index(dict.fromkeys(["en", "de", "cy"], records), tmp_path, bucket="duration:auto")
    words = [tmp_path, "--budget", "duration=300", "--world-size", 2, "--steps", 1024]
    assert mlindex("plan", *words).err.count("mlindex: warning:") <= 3
    (note,) = warnings_of("smaller", *words)
    assert int(note.split()[0]) > 100
    assert "--max-records" in remedies(note)[0]
    for flags in remedies(note):
        assert warnings_of("smaller", *words, *flags) == []


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        ("smaller", {"SELECT_SOURCES": ["many"]}),
        ("repeated", {"PROBABILITIES": {"big": 1, "tiny one": 1}}),
    ],
)
def test_with_a_config_a_remedy_names_its_keys(url, tmp_path, fault, keys):
    config = {"NAME": "MultiLevelBatchSamplerMultiSource", "BATCH_SIZE": 16, **keys}
    words = [url, "--config", tmp_path / "job.json", "--steps", 1024]
    (tmp_path / "job.json").write_text(json.dumps(config))
    (note,) = warnings_of(fault, *words)
    for line in re.findall(r"([A-Z_]+: .*?) in the config", note.partition("To keep")[0]):
        config |= yaml.safe_load(line)
    (tmp_path / "job.json").write_text(json.dumps(config))
    assert warnings_of(fault, *words) == []


@pytest.mark.parametrize("fault", ["smaller", "repeated"])
def test_with_a_state_a_remedy_changes_only_what_may_change(url, tmp_path, fault):
    (sampler,) = on_ranks(url, 8, 1, probabilities={"few": 1, "tiny one": 1})
    (tmp_path / "state").write_text(json.dumps(sampler.state_dict(step=10)))
    words = [url, "--state", tmp_path / "state", "--steps", 1000]
    (note,) = warnings_of(fault, *words)
    assert remedies(note)
    for flags in remedies(note):
        assert warnings_of(fault, *words, *flags) == []
