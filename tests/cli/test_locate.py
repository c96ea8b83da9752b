"""`locate`, and the states that the commands take."""

import json

import pytest
import torch

from mlindex import Loader, MultiLevelBatchSampler, RecordDataset, build_index, update_index
from tests.commands import mlindex
from tests.sampling import on_ranks, take

SOURCES = {
    "art": [{"id": n, "kind": "ab"[n % 2], "text": f"art-{n}"} for n in range(60)],
    "photos": [{"id": 100 + n, "text": f"photos-{n}"} for n in range(40)],
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return build_index(SOURCES, tmp_path_factory.mktemp("locate"))


def saved(tmp_path, state):
    (tmp_path / "state.json").write_text(json.dumps(state))
    return tmp_path / "state.json"


def uses_of(samplers, steps, wanted):
    """(step, rank, place) of each of the next draws of the record with the id `wanted`."""
    first = samplers[0].step
    return sorted(
        (step, rank, place)
        for rank, sampler in enumerate(samplers)
        for step, batch in enumerate(take(sampler, steps), first)
        for place, record in enumerate(batch)
        if record["id"] == wanted
    )


def found(*words):
    return [(use["step"], use["rank"], use["place"]) for use in mlindex("locate", *words).lines]


def test_a_state_is_enough_to_look_back_and_name_the_ranks_that_the_job_had(index, tmp_path):
    first = on_ranks(index, 12, 4)
    expected = uses_of(first, 30, 107)
    second = on_ranks(index, 6, 3, first[0].state_dict())
    expected += uses_of(second, 60, 107)
    assert len({rank for _, rank, _ in expected}) > 2
    job = [index.url, "--state", saved(tmp_path, second[0].state_dict())]
    assert found(*job, "--source", "photos", "--row", 7) == expected
    assert found(*job, "--where", "id==107") == expected
    later = uses_of(second, 40, 107)
    assert found(*job, "--where", "id==107", "--steps", 40) == later
    assert found(*job, "--where", "id==107", "--start-step", 90, "--steps", 40) == later != []
    step, rank, place = next(use for use in expected if use[1] == 3)
    assert mlindex("sample", *job, "--start-step", step, "--rank", rank).lines[place]["id"] == 107
    assert "--world-size above 3 at step 90" in mlindex("sample", *job, "--rank", 3).err


def test_a_state_without_ranks_asks_for_them(index, tmp_path):
    samplers = on_ranks(index, 8, 2)
    expected, state = uses_of(samplers, 30, 5), samplers[0].state_dict()
    del state["world_sizes"]
    job = [index.url, "--state", saved(tmp_path, state), "--where", "id==5"]
    assert "give --world-size" in mlindex("locate", *job).err
    assert found(*job, "--world-size", 2) == expected


def test_conditions_pick_records_in_buckets_and_splits(tmp_path):
    options = {"bucket": "kind", "holdout": {"val": 0.5}, "holdout_key": "id"}
    val = build_index({"art": SOURCES["art"]}, tmp_path, **options).with_split("val")
    job = [tmp_path, "--split", "val", "--batch-size", 3, "--no-endless"]
    job += ["--steps", len(MultiLevelBatchSampler(val, 3, endless=False))]
    records = mlindex("sample", *job, "--with-ids", "--with-steps").lines
    assert sorted(r["id"] for r in records) == sorted(r["id"] for r in val)
    uses = mlindex("locate", *job, "--where", "kind==b", "--where", "id>=30").lines
    expected = [(r["__row__"], r["__step__"]) for r in records if r["id"] % 2 and r["id"] >= 30]
    assert [(use["row"], use["step"]) for use in uses] == sorted(expected) != []


def test_a_record_keeps_its_uses_through_an_update(tmp_path):
    before = on_ranks(build_index({"art": SOURCES["art"]}, tmp_path / "index"), 4, 2)
    take(before[0], 5)
    state = before[0].state_dict()
    after = on_ranks(update_index(tmp_path / "index", where="id>=20"), 4, 2, state)
    job = [tmp_path / "index", "--state", saved(tmp_path, state), "--start-step", 5, "--steps", 40]
    assert found(*job, "--where", "id==33") == uses_of(after, 40, 33) != []
    assert "Give the --index-version" in mlindex("locate", *job, "--row", 13).err
    assert found(*job, "--row", 13, "--index-version", 2) == found(*job, "--where", "id==33")


def test_a_row_from_before_an_update_is_found_with_a_later_state(tmp_path):
    (before,) = on_ranks(build_index({"art": SOURCES["art"]}, tmp_path / "index"), 4, 1)
    take(before, 5)
    (after,) = on_ranks(update_index(tmp_path / "index", where="id>=20"), 4, 1, before.state_dict())
    take(after, 40)
    job = [tmp_path / "index", "--state", saved(tmp_path, after.state_dict())]
    assert mlindex("locate", *job, "--row", 33).status == 2
    assert found(*job, "--row", 33, "--index-version", 1) == found(*job, "--where", "id==33") != []
    assert "no longer in version 2" in mlindex("locate", *job, "--row=3", "--index-version=1").err


@pytest.mark.parametrize("mix", ["batch", "record"])
def test_a_loaders_state_has_the_shares_that_were_just_set(index, tmp_path, mix):
    (sampler,) = on_ranks(index, 4, 1, mix=mix, window=16, columns=["text"])
    loader = Loader(sampler)
    take(loader, 5)
    loader.set_probabilities({"art": 1, "photos": 6})
    job = [index.url, "--state", saved(tmp_path, loader.state_dict()), "--steps", 40]
    expected = [text for batch in take(loader, 40) for text in batch["text"]]
    for flags in ([], ["--batch-size", 4]):
        lines = mlindex("sample", *job, "--columns", "text", *flags).lines
        assert [line["text"] for line in lines] == expected


def test_a_state_saved_right_after_a_restart_on_other_ranks_has_those(index, tmp_path):
    (first, *_) = on_ranks(index, 8, 4)
    first.seek(5)
    first.set_probabilities({"art": 1})
    second = on_ranks(index, 6, 3, first.state_dict())
    job = [index.url, "--state", saved(tmp_path, second[0].state_dict()), "--rank", 2]
    assert mlindex("sample", *job).lines == next(iter(second[2]))


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "snapshot_every_n_steps": 4}])
def test_a_stateful_data_loaders_state_is_found_in_a_checkpoint(index, tmp_path, options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = MultiLevelBatchSampler(index.sources["photos"], 2)
    loader = StatefulDataLoader(RecordDataset(), batch_sampler=sampler, **options)
    batches = iter(loader)
    take(batches, 6)
    torch.save({"model": torch.ones(3), "data": loader.state_dict()}, tmp_path / "last.pt")
    files = tmp_path / "last.pt", saved(tmp_path, loader.state_dict())
    expected = list(next(batches)["text"])
    for file in files:
        assert [r["text"] for r in mlindex("sample", index.url, "--state", file).lines] == expected


def test_a_file_without_exactly_one_state_says_what_to_save(index, tmp_path):
    (sampler,) = on_ranks(index, 4, 1)
    state = sampler.state_dict()
    for content, message in [
        ({"step": 3}, "Save the state_dict()"),
        ([state, sampler.state_dict(step=1)], "holds 2 states"),
        ({"mlindex": "{"}, "damaged"),
        (state | {"world_sizes": [[0, 0]]}, "damaged"),
        (state | {"state_version": 4, "phase": None}, "Upgrade"),
    ]:
        assert message in mlindex("sample", index.url, "--state", saved(tmp_path, content)).err
    torch.save(sampler, tmp_path / "whole.pt")
    assert "file of its own" in mlindex("sample", index.url, "--state", tmp_path / "whole.pt").err
    job = [index.url, "--state", saved(tmp_path, state), "--where", "id==1"]
    assert "nothing to look back on" in mlindex("locate", *job).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steps 1 --where id==999", "No record in the split 'train' has id == 999"),
        ("--steps 1 --where idd==1", "'idd'"),
        ("--steps 1 --where id>=0", "More than 50 records"),
        ("--steps 1 --where id==1 --row 1", "not allowed with"),
        ("--steps 1 --row 1 --split val", "Unknown split 'val'"),
        ("--where id==1", "give a number of --steps, or a --state"),
    ],
)
def test_a_mistake_gets_one_clear_message(index, words, message, monkeypatch):
    monkeypatch.setattr("mlindex.cli.locate._MOST_RECORDS", 50)
    outcome = mlindex("locate", index.url, "--batch-size", 2, *words.split())
    assert outcome.status
    assert message in outcome.err
