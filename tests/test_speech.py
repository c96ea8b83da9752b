"""A NeMo-style manifest of 12 languages, batched by seconds and balanced by hours."""

import json
import random
from collections import Counter
from statistics import mean

import pytest

from mlindex import Budget, Index, MultiLevelBatchSampler, MultiLevelBatchSamplerMultiSource
from tests.commands import mlindex
from tests.sampling import take

LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "pl", "cs", "fi", "et", "mt"]
BUDGET = Budget("duration", 300)

# A rare length in a rare language is a bucket of fewer clips than a batch.
pytestmark = pytest.mark.filterwarnings("ignore:.*min_bucket")


@pytest.fixture(scope="module")
def clips():
    """The first language has 20 times the clips of the last, and they are twice as long."""
    draw, found = random.Random(0), []
    for rank, lang in enumerate(LANGUAGES):
        for number in range(round(12_000 * 0.76**rank)):
            seconds = round(draw.lognormvariate(2.1 - 0.06 * rank, 0.5), 2)
            path = f"{lang}/{number}.flac"
            if 1 <= seconds <= 30:
                found.append(
                    {"audio_filepath": path, "duration": seconds, "text": "", "lang": lang}
                )
    draw.shuffle(found)
    return found


@pytest.fixture(scope="module")
def index(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    manifest = folder / "train_manifest.json"  # NeMo's manifests are JSON Lines, named .json.
    manifest.write_text("".join(json.dumps(clip) + "\n" for clip in clips))
    flags = ["--source-by", "lang", "--bucket", "duration:auto"]
    done = mlindex("build", manifest, "-o", folder / "index", *flags)
    assert done.status == 0, done.err
    return Index.open(folder / "index")


def shares(amounts):
    return {name: amount / sum(amounts.values()) for name, amount in amounts.items()}


@pytest.mark.parametrize("temperature", [1, 3, 1000])
@pytest.mark.slow
def test_batches_fill_300_seconds_and_temperature_balances_hours(clips, index, temperature):
    sampler = MultiLevelBatchSamplerMultiSource(
        index, BUDGET, temperature=temperature, share_by="duration", record_format="numpy"
    )
    batches = take(sampler, 2048)
    assert max(len(b["duration"]) * b["duration"].max() for b in batches) <= 300
    assert mean(b["duration"].sum() for b in batches) > 270

    stored, drawn = Counter(), Counter()
    for clip in clips:
        stored[clip["lang"]] += clip["duration"]
    for batch in batches:
        drawn[batch["__source__"][0]] += batch["duration"].sum()
    wanted = shares({lang: seconds ** (1 / temperature) for lang, seconds in stored.items()})
    assert shares(drawn) == pytest.approx(wanted, abs=0.003)


def test_an_epoch_by_seconds_has_each_clip_once(clips, index):
    batches = list(MultiLevelBatchSampler(index, BUDGET, endless=False, record_format="numpy"))
    assert max(len(b["duration"]) * b["duration"].max() for b in batches) <= 300
    paths = sorted(path for batch in batches for path in batch["audio_filepath"])
    assert paths == sorted(clip["audio_filepath"] for clip in clips)
