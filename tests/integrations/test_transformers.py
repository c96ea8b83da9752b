"""`Trainer` in one process. test_jobs.py kills it on two."""

import json
from collections import Counter

import pytest

import mlindex as m

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

ROWS = 23


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    records = [{"id": n, "input_ids": [n] * (1 + n % 5), "note": "x"} for n in range(ROWS)]
    return m.build_index(records, tmp_path_factory.mktemp("index"), bucket="len(input_ids):3")


def pad(records):
    import torch

    assert all(record.keys() == {"id", "input_ids"} for record in records)
    rows = [record["input_ids"] + [0] * (5 - len(record["input_ids"])) for record in records]
    return {"input_ids": torch.tensor(rows), "id": torch.tensor([r["id"] for r in records])}


def trainer_of(folder, loader, evaluated=None, **options):
    import torch
    from transformers import TrainingArguments

    from mlindex.integrations.transformers import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def forward(self, id, input_ids=None):
            self.seen += [id.tolist()] * self.training
            return {"loss": (self.weight * id).mean(), "logits": id[:, None] * 2}

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 1}
    arguments = TrainingArguments(folder, label_names=["id"], **quiet, **options)
    return Trainer(Model(), arguments, pad, train_dataset=loader, eval_dataset=evaluated)


def train(folder, loader, step=None, **options):
    trainer = trainer_of(folder / f"from-{step}", loader, **options)
    trainer.train(step and str(folder / "from-None" / f"checkpoint-{step}"))
    return trainer


def loader_of(index, size=4, max_steps=None, **options):
    return m.Loader(m.MultiLevelBatchSampler(index, size, **options), max_steps=max_steps)


def counts(batches):
    return Counter(row for batch in batches for row in batch)


SETUPS = {
    "epochs": ({"endless": False}, {"num_train_epochs": 2}, 14),
    "part of an epoch": ({"endless": False}, {"num_train_epochs": 1.5}, 13),
    "epochs by steps": ({"endless": False}, {"max_steps": 4}, 10),
    "endless": ({}, {"max_steps": 3}, 9),
    "the loader's max_steps": ({"max_steps": 8}, {}, 8),
}


@pytest.mark.parametrize("name", SETUPS)
def test_every_checkpoint_resumes_with_accumulation_that_does_not_divide_the_epoch(
    index, tmp_path, name
):
    drawing, options, batches = SETUPS[name]
    options = {**options, "gradient_accumulation_steps": 3}
    whole = train(tmp_path, loader_of(index, **drawing), **options)
    assert len(whole.model.seen) == batches
    for step in range(1, whole.state.global_step + 1):
        file = tmp_path / "from-None" / f"checkpoint-{step}" / "trainer_state.json"
        state = json.loads(file.read_text())["stateful_callbacks"]["mlindex"]["mlindex"]
        rest = train(tmp_path, loader_of(index, **drawing), step, **options)
        assert rest.model.seen == whole.model.seen[json.loads(state)["step"] :], step
        assert rest.model.weight == whole.model.weight
        assert (rest.state.global_step, rest.state.max_steps) == (whole.state.max_steps,) * 2


@pytest.mark.parametrize("sizes", [(6, 2), (2, 6)])
@pytest.mark.parametrize("kind", ["records", "positions"])
def test_each_example_comes_once_an_epoch_after_a_resume_with_another_batch_size(
    index, tmp_path, sizes, kind
):
    def make(size):
        if kind == "records":
            return loader_of(index, size, endless=False)
        return m.Loader(m.DistributedSampler(index), index, batch_size=size)

    first = train(tmp_path, make(sizes[0]), num_train_epochs=1)
    rest = train(tmp_path, make(sizes[1]), 2, num_train_epochs=3)
    assert counts(first.model.seen[:2] + rest.model.seen) == dict.fromkeys(range(ROWS), 3)
    assert rest.state.epoch == 3


def test_evaluation_weighs_each_record_once_every_time(index, tmp_path):
    trainer = trainer_of(tmp_path, None, {"val": loader_of(index, 5, endless=False)})
    assert [trainer.evaluate()["eval_val_loss"] for _ in range(2)] == [pytest.approx(11)] * 2
    found = trainer.predict(loader_of(index, 5, endless=False))
    assert sorted(found.label_ids) == list(range(ROWS))
    assert found.predictions[:, 0].tolist() == (found.label_ids * 2).tolist()


@pytest.mark.parametrize("record_format", ["torch", "numpy", "arrow"])
def test_the_data_collator_gets_the_records_of_any_format(index, tmp_path, record_format):
    trainer = trainer_of(tmp_path, loader_of(index, record_format=record_format, endless=False))
    collated = []
    trainer.data_collator = lambda records: collated.append(records) or pad(records)
    trainer.train()
    assert counts(trainer.model.seen) == dict.fromkeys(range(ROWS), 3)
    assert [[record["id"] for record in records] for records in collated] == trainer.model.seen


@pytest.mark.parametrize("hook", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
@pytest.mark.parametrize("endless", [True, False])
def test_a_checkpoint_for_sigterm_loses_no_batch(index, tmp_path, hook, endless):
    from transformers import TrainerCallback
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    options = {"max_steps": 6, "gradient_accumulation_steps": 2}
    whole = train(tmp_path / "whole", loader_of(index, endless=endless), **options)
    stopped = trainer_of(
        tmp_path, loader_of(index, endless=endless), enable_jit_checkpoint=True, **options
    )
    stopped.args.save_strategy, callbacks = "no", stopped.callback_handler.callbacks
    (saver,) = (found for found in callbacks if isinstance(found, JITCheckpointCallback))

    def request(self, args, state, control, **_):
        saver.jit_manager.is_checkpoint_requested = state.global_step == 3

    callbacks.insert(0, type("Signal", (TrainerCallback,), {hook: request})())
    stopped.train()
    rest = trainer_of(tmp_path / "rest", loader_of(index, endless=endless), **options)
    rest.train(str(tmp_path / "checkpoint-3"))
    assert rest.model.seen == whole.model.seen[6:]
    assert rest.model.weight == whole.model.weight


def test_mistakes_name_their_fix(index, tmp_path):
    with pytest.raises(m.ArgumentError, match="Set max_steps"):
        train(tmp_path, loader_of(index))
    with pytest.raises(m.ArgumentError, match="would end after 2 of its 4 steps"):
        train(tmp_path, loader_of(index, max_steps=4), max_steps=4, gradient_accumulation_steps=2)
    with pytest.raises(m.ArgumentError, match="endless=False"):
        trainer_of(tmp_path, None).evaluate(loader_of(index))
    with pytest.raises(m.ArgumentError, match="has max_steps"):
        trainer_of(tmp_path, None).evaluate(loader_of(index, max_steps=2, endless=False))
    own = m.Loader(m.MultiLevelBatchSampler(index, 4), collate_fn=list, max_steps=1)
    with pytest.raises(m.ArgumentError, match="data_collator would not be used"):
        train(tmp_path, own)
    train(tmp_path, list(index), max_steps=1)
    with pytest.raises(m.StateError, match="ignore_data_skip=True"):
        train(tmp_path, loader_of(index), 1, max_steps=2)
    assert train(tmp_path, loader_of(index), 1, max_steps=2, ignore_data_skip=True).model.seen
