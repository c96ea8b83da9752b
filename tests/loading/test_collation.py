import datetime

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from mlindex import ArgumentError
from mlindex.loading.collation import collate


def column(*values):
    return collate([{"meta": {"x": value}} for value in values])["meta"]["x"]


def test_lists_of_numbers_become_rows():
    assert torch.equal(column([1, 2, 3], [4, 5, 6]), torch.tensor([[1, 2, 3], [4, 5, 6]]))
    assert column([[0.1]], [[2.0]]).tolist() == [[[0.1]], [[2.0]]]


@pytest.mark.parametrize(
    "values",
    [
        ("a", None),
        (None, None),
        (None, b"a"),
        (["a", "b"], ["c"]),
        ([], [{"role": "user"}]),
        ([], []),
    ],
)
def test_text_and_other_lists_keep_an_entry_for_each_record(values):
    assert column(*values) == list(values)


@pytest.mark.parametrize(
    "item",
    [
        {
            "n": 1,
            "x": 0.5,
            "on": True,
            "a": np.ones(3),
            "views": [torch.ones(2), torch.ones(3)],
        },
        (torch.ones(2), 7),
        [1, [2, 3]],
    ],
)
def test_all_else_is_collated_as_torch_does(item):
    torch.testing.assert_close(collate([item] * 3), default_collate([item] * 3))


@pytest.mark.parametrize(
    ("values", "fault"),
    [
        ((1, None), "None in some records. Fill it"),
        ((None, [1]), "None in some records"),
        ((None, {"y": "a"}), "None in some records"),
        (([1, 2], [3]), "size differs between records. Pad"),
        (([], [3]), "size differs"),
        ((torch.ones(2), torch.ones(3)), "size differs"),
        ((datetime.date.min,) * 2, "cannot stack values such as datetime.date"),
        (({"y": 1}, {}), "only some records have it"),
    ],
)
def test_a_failure_names_the_field_and_the_fix(values, fault):
    with pytest.raises(ArgumentError, match=rf"field 'meta\.x.*{fault}"):
        column(*values)


@pytest.mark.parametrize("second", [[2, 1], [4], []])
def test_a_packs_lists_of_documents_stay_lists_whatever_their_lengths(second):
    packs = [
        {"input_ids": [5] * 4, "position_ids": [0] * 4, "seq_lens": lengths, "id": lengths}
        for lengths in ([1, 3], second)
    ]
    batch = collate(packs)
    assert batch["seq_lens"] == batch["id"] == [[1, 3], second]
    assert batch["input_ids"].shape == batch["position_ids"].shape == (2, 4)
