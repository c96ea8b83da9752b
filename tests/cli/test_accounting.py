"""inspect, sample, locate and plan."""

import itertools
import json
import subprocess
import sys

import pytest

from mlindex import MultiLevelBatchSamplerMultiSource, ReadOptions, build_index
from tests.commands import mlindex
from tests.indexes import write_index
from tests.sampling import on_ranks, take


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    sizes = {"art": 300, "photos": {"tall": 900, "wide": 3}}
    return write_index(tmp_path_factory.mktemp("accounting"), sizes, run_rows=16)


def flat(batches):
    return list(itertools.chain(*batches))


def test_sample_needs_no_flags_whatever_the_sources(tmp_path):
    pets = [{"label": label} for label in ("cat", "dog")] * 20
    build_index(pets, tmp_path / "pets", source_by="label")
    labels = sorted(record["label"] for record in mlindex("sample", tmp_path / "pets").lines)
    assert labels == ["cat"] * 4 + ["dog"] * 4
    build_index({"train": pets, "test": [{"other": 1}] * 9}, tmp_path / "unlike")
    assert len(mlindex("sample", tmp_path / "unlike").lines) == 8


def test_inspect_shows_sources_buckets_and_fields(index):
    facts = mlindex("inspect", index.url, "--json").json
    assert (facts["records"], facts["fingerprint"]) == (1203, index.fingerprint)
    assert facts["sources"]["art"]["fields"] == {"id": "int64", "text": "string"}
    assert [p["records"] for p in facts["sources"]["photos"]["partitions"]] == [900, 3]
    lines = [line.split() for line in mlindex("inspect", index.url).out.splitlines()]
    assert ["photos", "/", "tall", "900", "74.8%"] in [line[:5] for line in lines]
    assert ["art", "text", "string"] in lines


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--prob art=7 --prob photos=3", {"probabilities": {"art": 0.7, "photos": 0.3}}),
        ("--weight art=5 --mix rank --seed 3", {"weights": {"art": 5}, "mix": "rank", "seed": 3}),
        ("--temperature 3 --with-ids", {"temperature": 3, "with_ids": True}),
        ("--select art --lanes 2", {"select_sources": "art", "read": ReadOptions(lanes=2)}),
        ("--no-endless --columns text", {"endless": False, "columns": ["text"]}),
    ],
)
def test_sample_prints_what_the_sampler_draws(index, flags, options):
    sampler = on_ranks(index, 12, 3, **options)[1]
    sampler.seek(95)
    expected = take(itertools.chain(sampler, sampler), 10)
    run = ["--batch-size", 4, "--rank", 1, "--world-size", 3, "--start-step", 95, "--steps", 10]
    assert mlindex("sample", index.url, *run, *flags.split()).lines == flat(expected)


def test_a_state_tells_what_any_step_held_after_the_mix_changed(index, tmp_path):
    (first,) = on_ranks(index, 6, 1, seed=5, probabilities={"art": 1})
    drawn = take(first, 20)
    options = {"seed": 5, "temperature": 2, "read": ReadOptions(lanes=4)}
    (second,) = on_ranks(index, 8, 1, first.state_dict(), **options)
    drawn += take(second, 30)
    state = tmp_path / "state.json"
    state.write_text(json.dumps(second.state_dict(step=30)))
    run = [index.url, "--state", state]
    assert mlindex("sample", *run, "--start-step", 0, "--steps", 50).lines == flat(drawn)
    assert mlindex("sample", *run, "--with-steps").lines == [
        r | {"__step__": 30} for r in drawn[30]
    ]
    assert mlindex("sample", *run, "--world-size", 2, "--rank", 1).lines == drawn[30][4:]
    changed = mlindex("sample", *run, "--prob", "photos=1", "--steps", 5).lines
    assert [record["__source__"] for record in changed] == ["photos"] * 40

    row = drawn[7][2]["id"]
    found = mlindex(
        "locate", *run, "--source", "art", "--row", row, "--start-step", 0, "--steps", 50
    )
    assert found.lines == [{"step": 7, "rank": 0, "place": 2, "pass": 0}]


def test_a_config_describes_a_run_with_a_curriculum(index, tmp_path):
    curriculum = {0: {"art": 1}, 5: {"photos": 1}}
    config = tmp_path / "run.yaml"
    config.write_text(
        f"NAME: MultiLevelBatchSamplerMultiSource\nINDEX_FILE: {json.dumps(index.url)}\n"
        f"BATCH_SIZE: 3\nSEED: 4\nPROBABILITIES: {curriculum}\n"
    )
    expected = take(on_ranks(index, 6, 2, seed=4, probabilities=curriculum)[1], 8)
    run = ["--config", config, "--world-size", 2, "--steps", 8]
    assert mlindex("sample", *run, "--rank", 1).lines == flat(expected)
    assert mlindex("plan", *run, "--json").json["sources"]["art"]["steps"] == 5
    assert "belongs in that file" in mlindex("sample", *run, "--prob", "art=1").err


def test_locate_counts_rows_in_the_source(index):
    run = [index.url, "--batch-size", 5, "--steps", 400]
    records = mlindex("sample", *run, "--with-ids", "--with-steps").lines
    steps = [r["__step__"] for r in records if (r["__source__"], r["__row__"]) == ("photos", 901)]
    found = mlindex("locate", *run, "--source", "photos", "--row", 901).lines
    assert [use["step"] for use in found] == steps != []


def test_locate_asks_which_version_a_row_counts_in_when_buckets_have_grown(tmp_path):
    old = build_index([{"kind": k} for k in "aabb"], tmp_path, bucket="kind")
    (tmp_path / "state").write_text(json.dumps(on_ranks(old, 2, 1)[0].state_dict(step=9)))
    build_index([{"kind": "a"}], tmp_path, append=True)
    run = [tmp_path, "--state", tmp_path / "state", "--row", 2, "--start-step", 0, "--steps", 9]
    assert "Give the --index-version" in mlindex("locate", *run).err
    assert mlindex("locate", *run, "--index-version", 1).lines


def test_plan_counts_steps_exactly_and_warns(index):
    shares = {"art": 0.9, "photos": 0.1}
    run = [index.url, "--batch-size", 8, "--world-size", 2, "--steps", 1500]
    run += ["--prob", "art=0.9", "--prob", "photos=0.1"]
    facts = mlindex("plan", *run, "--json").json
    sampler = on_ranks(index, 16, 2, probabilities=shares)[0]
    take(sampler, 1500)
    art = facts["sources"]["art"]
    assert art["drawn"] == 2 * sampler.stats()["records"]["art"] == 16 * art["steps"]
    assert (art["passes"], art["repeats"]) == (art["drawn"] / 300, art["drawn"] - 300)
    assert facts["sources"]["photos"]["buckets"].keys() == {"tall", "wide"}
    warnings = mlindex("plan", *run).err
    assert "Source 'art' is repeated 72 times" in warnings
    assert "Bucket 'wide' of 'photos' is smaller than a batch" in warnings


def test_plan_counts_whole_epochs(index):
    run = [index.url, "--batch-size", 7, "--no-endless", "--steps", 3 * (43 + 129 + 1), "--json"]
    sources = mlindex("plan", *run).json["sources"]
    assert [(s["drawn"], s["passes"]) for s in sources.values()] == [(900, 3), (2709, 3)]


@pytest.mark.parametrize(("ranks", "lanes"), [(1, 64), (4, 64), (16, 4)])
def test_plan_foresees_requests_and_memory(tmp_path, ranks, lanes):
    index = write_index(tmp_path, {"a": 40_000}, run_rows=64)
    run = ["--batch-size", 64 // ranks, "--world-size", ranks, "--lanes", lanes, "--no-endless"]
    expected = mlindex("plan", tmp_path, *run, "--steps", 625, "--json").json["per_rank"]
    sampler = MultiLevelBatchSamplerMultiSource(
        index, 64 // ranks, 0, num_replicas=ranks, endless=False, read=ReadOptions(lanes=lanes)
    )
    assert len(list(sampler)) == 625
    assert expected["requests"] == pytest.approx(sampler.stats()["requests"], rel=0.15)
    assert expected["bytes_read"] == pytest.approx(sampler.stats()["bytes_read"], rel=0.3)
    starved = mlindex("plan", tmp_path, *run, "--steps", 625, "--memory-bytes", 1000)
    assert "memory_bytes" in starved.err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("plan --steps 1", 2, "give a --batch-size"),
        ("sample --batch-size 0", 2, "at least 1"),
        ("sample --batch-size 1 --rank 2 --world-size 2", 2, "--world-size above 2"),
        ("sample --batch-size 1 --prob art", 2, "NAME=NUMBER"),
        ("sample --batch-size 1 --prob art=1 --prob art=2", 2, "twice"),
        ("sample --batch-size 1 --prob fotos=1", 1, "Did you mean 'photos'?"),
        ("sample --batch-size 1 --prob art=nan", 1, "finite"),
        ("sample --state nowhere.json", 1, "does not exist"),
        ("locate --batch-size 1 --steps 1 --row 0", 2, "give a --source"),
        ("locate --batch-size 1 --steps 1 --row 300 --source art", 1, "no row 300"),
        ("inspect --index-version 9", 1, "no version 9"),
    ],
)
def test_a_mistake_gets_one_clear_message(index, words, status, message):
    command, *flags = words.split()
    outcome = mlindex(command, index.url, *flags)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_commands_do_not_import_torch_and_help_imports_no_arrow(index):
    program = (
        "import sys\nfrom mlindex.cli import COMMANDS, main\n"
        "assert not {'pyarrow', 'numpy'} & sys.modules.keys()\n"
        "[__import__(f'mlindex.cli.{name}') for name in COMMANDS]\n"
        f"assert main(['sample', {index.url!r}, '--batch-size', '1']) == 0\n"
        "assert not {'torch', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_a_closed_pipe_ends_sample_quietly(index):
    words = ["-m", "mlindex", "sample", index.url, "--batch-size", "64", "--steps", "1000000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *words], **pipes) as process:
        assert "text" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
