"""A NeMo-style manifest of 12 languages, batched by seconds and balanced by hours."""

import json
import random
from collections import Counter
from statistics import mean

import pytest

from mlindex import (
    Budget,
    Index,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    build_index,
)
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


@pytest.mark.parametrize("mix", ["batch", "record"])
@pytest.mark.parametrize("temperature", [1, 3, 1000])
@pytest.mark.slow
def test_batches_fill_300_seconds_and_temperature_balances_hours(clips, index, temperature, mix):
    sampler = MultiLevelBatchSamplerMultiSource(
        index, BUDGET, temperature=temperature, share_by="duration", mix=mix, record_format="numpy"
    )
    batches = take(sampler, 2048)
    assert max(len(b["duration"]) * b["duration"].max() for b in batches) <= 300
    assert mean(b["duration"].sum() for b in batches) > 270

    stored, drawn = Counter(), Counter()
    for clip in clips:
        stored[clip["lang"]] += clip["duration"]
    for batch in batches:
        for lang, seconds in zip(batch["__source__"], batch["duration"], strict=True):
            drawn[lang] += seconds
    wanted = shares({lang: seconds ** (1 / temperature) for lang, seconds in stored.items()})
    assert shares(drawn) == pytest.approx(wanted, abs=0.003)


@pytest.mark.parametrize("mix", ["batch", "record"])
def test_an_epoch_by_seconds_has_each_clip_once(clips, index, mix):
    options = {"mix": mix, "endless": False, "record_format": "numpy"}
    batches = list(MultiLevelBatchSampler(index, BUDGET, **options))
    assert max(len(b["duration"]) * b["duration"].max() for b in batches) <= 300
    paths = sorted(path for batch in batches for path in batch["audio_filepath"])
    assert paths == sorted(clip["audio_filepath"] for clip in clips)


@pytest.fixture(scope="module")
def walk_through(tmp_path_factory):
    """The clips of docs/speech.md."""
    draw = random.Random(0)
    clips = [
        {"id": f"{lang}/{n}", "duration": round(draw.triangular(20, 200, 80)) / 10, "lang": lang}
        for place, lang in enumerate(LANGUAGES)
        for n in range(round(6000 * 0.8**place))
    ]
    folder = tmp_path_factory.mktemp("walk-through")
    return build_index(clips, folder, source_by="lang", bucket="duration:auto")


def on_8_ranks(index, steps, **options):
    """Each step's batches."""
    options |= {"mix": "record", "temperature": 3, "share_by": "duration", "num_replicas": 8}
    samplers = (MultiLevelBatchSamplerMultiSource(index, BUDGET, n, **options) for n in range(8))
    return list(zip(*(take(sampler, steps) for sampler in samplers), strict=True))


@pytest.mark.parametrize(("min_bucket", "most"), [(None, 0.05), (900, 0.01)])
@pytest.mark.slow
def test_on_8_ranks_few_clips_repeat_within_a_step(walk_through, min_bucket, most):
    steps = on_8_ranks(walk_through, 500, min_bucket=min_bucket, record_format="numpy")
    ids = [[clip for batch in step for clip in batch["id"]] for step in steps]
    assert 1 - sum(len(set(step)) for step in ids) / sum(map(len, ids)) < most
    assert mean(batch["duration"].sum() for step in steps for batch in step) > 270


@pytest.mark.slow
def test_with_a_limit_of_4_passes_every_maltese_clip_comes_4_times(walk_through):
    steps = on_8_ranks(walk_through, 400, max_passes={"mt": 4})
    clips = (clip for step in steps for batch in step for clip in batch)
    drawn = Counter(c["id"] for c in clips if c["lang"] == "mt" and "__padding__" not in c)
    assert drawn == {clip["id"]: 4 for clip in walk_through.sources["mt"]}
