import pickle
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mlindex import ArgumentError, EmptyBatchCollator
from tests.indexes import write_index

Pair = namedtuple("Pair", "image label")


def test_an_empty_batch_keeps_structure_shapes_and_types():
    item = {"pair": Pair(torch.ones(3, 2), 1), "text": "secret", "both": (0.5, "secret")}
    collate = EmptyBatchCollator(item)
    empty = collate([])
    assert (empty["pair"].image.shape, empty["pair"].label.dtype) == ((0, 3, 2), torch.int64)
    assert (empty["text"], empty["both"][0].shape, empty["both"][1]) == ([], (0,), ())
    assert collate([item] * 3)["pair"].image.shape == (3, 3, 2)
    empty["text"].append("changed")
    assert collate([])["text"] == []


def test_nothing_of_the_example_is_kept():
    collate = EmptyBatchCollator({"text": "secret", "x": torch.ones(100)})
    assert b"secret" not in pickle.dumps(collate)
    assert collate([])["x"].untyped_storage().nbytes() == 0


def test_a_custom_collate_fn_keeps_its_containers():
    @dataclass
    class Batch:
        tokens: UserDict
        records: list
        mask: None = None

    collate = EmptyBatchCollator([1, 2], lambda items: Batch(UserDict(ids=np.array(items)), items))
    empty = collate([])
    assert type(empty.tokens) is UserDict
    assert (empty.tokens["ids"].shape, empty.records, empty.mask) == ((0, 2), [], None)


@pytest.mark.parametrize("value", [len, lambda items: torch.zeros(5, len(items))])
def test_a_value_without_a_row_for_each_item_is_refused_by_name(value):
    with pytest.raises(ArgumentError, match=r"batch\['odd'\] .* one row for each item"):
        EmptyBatchCollator(1, lambda items: {"odd": value(items)})


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_workers_first_batch_from_an_index_may_be_empty(tmp_path):
    index = write_index(tmp_path, {"a": 5})
    collate = EmptyBatchCollator(index[0])
    loader = DataLoader(index, batch_sampler=[[], [3]], collate_fn=collate, num_workers=1)
    assert [(b["id"].tolist(), b["text"]) for b in loader] == [([], []), ([3], ["a-3"])]
