"""The versions of a state. The fixtures of version 2 must load for good: never write them anew."""

import json
from pathlib import Path

import pytest

from mlindex import MlindexWarning, StateError
from tests.indexes import write_index
from tests.sampling import global_batches, on_ranks, take

FIXTURES = Path(__file__).parents[2] / "fixtures" / "state-2"
SAVED = json.loads((FIXTURES / "states.json").read_text())
# From these steps on, a limit gives whole passes, and records are no longer chosen slot by slot.
SAME_UNTIL = {"max_passes": 46, "waiting": 1024}


@pytest.mark.parametrize("name", SAVED)
def test_a_version_2_state_goes_on_as_it_would_have(name):
    saved = SAVED[name]
    samplers = on_ranks(FIXTURES / "index", 4, 2, saved["state"], **saved["options"])
    state = samplers[0].state_dict()
    assert (state["state_version"], state["phase"]) == (3, saved["state"]["phase"])
    for step, expected in saved["batches"].items():
        for sampler in samplers:
            sampler.seek(int(step))
        same = SAME_UNTIL.get(name, 2**62) - int(step)
        assert global_batches(samplers, len(expected))[: max(0, same)] == expected[: max(0, same)]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("repaying", lambda state: state["phase"]["owed"].reverse()),
        ("repaying", lambda state: state["phase"].pop("repaying")),
        ("repaying", lambda state: state.update(live_shares={"0": {"a": "much"}})),
        ("updated", lambda state: state["phase"].pop("numberings")),
    ],
)
def test_damage_to_what_version_2_adds_is_noticed(name, damage):
    saved = json.loads(json.dumps(SAVED[name]))
    damage(saved["state"])
    with pytest.raises(StateError, match=r"damaged.*Load an earlier checkpoint"):
        on_ranks(FIXTURES / "index", 4, 2, saved["state"], **saved["options"])


def test_a_state_whose_history_is_too_large_still_goes_on(tmp_path, monkeypatch):
    stages = {5 * n: {"a": n + 1, "b": 7} for n in range(20)}
    (sampler,) = on_ranks(write_index(tmp_path, {"a": 50, "b": 40}), 2, 1, probabilities=stages)
    sampler.seek(83)
    monkeypatch.setattr("mlindex.samplers.records.state.MAX_HISTORY_BYTES", 1000)
    with pytest.warns(MlindexWarning, match="steps before 80 cannot be looked up"):
        (resumed,) = on_ranks(tmp_path, 2, 1, sampler.state_dict(), probabilities=stages)
    (again,) = on_ranks(tmp_path, 2, 1, resumed.state_dict(), probabilities=stages)
    assert take(resumed, 30) == take(again, 30) == take(sampler, 30)
