"""`DataModule` in one process: every checkpoint that Lightning writes resumes exactly."""

import pytest

import mlindex as m
from tests.indexes import write_index
from tests.sampling import take, texts

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("index"), {"a": 19})


def fit(data, folder, checkpoint=None, fails_at=None, **options):
    """The texts of each batch that is trained on, and of each validation."""
    import torch
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

    trained, validated = [], []

    class Recorder(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            assert len(trained) != fails_at
            trained.append(batch)
            return self.weight * 1

        def on_validation_start(self):
            validated.append([])

        def validation_step(self, batch):
            validated[-1] += batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}-{step}", save_top_k=-1),
    ]
    savers += [OnExceptionCheckpoint(folder)] if fails_at else []
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", callbacks=savers, **quiet, **options)
    trainer.fit(Recorder(), data, ckpt_path=checkpoint)
    return trained, validated


def loader(index, size=4, **options):
    return m.Loader(m.MultiLevelBatchSampler(index, size, **options), collate_fn=texts)


def positions(index, size=4):
    return m.Loader(m.DistributedSampler(index), index, batch_size=size, collate_fn=texts)


def epochs(made, count, most=None):
    return [batch for n in range(count) for batch in (made.set_epoch(n), take(made, most))[1]]


def consumed(checkpoint):
    import torch

    loop = torch.load(checkpoint, weights_only=False)["loops"]["fit_loop"]
    return loop["epoch_loop.batch_progress"]["total"]["processed"]


SETUPS = {
    "epochs": (False, {"max_epochs": 3}),
    "epochs by steps": (False, {"max_steps": 13}),
    "short epochs": (False, {"max_epochs": 3, "limit_train_batches": 2}),
    "accumulating": (False, {"max_epochs": 2, "accumulate_grad_batches": 2}),
    "validating within epochs": (False, {"max_epochs": 2, "val_check_interval": 2}),
    "endless": (True, {"max_steps": 7, "val_check_interval": 3}),
    "endless in short epochs": (True, {"max_epochs": 3, "limit_train_batches": 2}),
    "endless in short epochs by steps": (True, {"max_steps": 7, "limit_train_batches": 3}),
}


@pytest.mark.parametrize("validates", [False, True], ids=["training", "validating"])
@pytest.mark.parametrize("name", SETUPS)
def test_every_checkpoint_resumes_the_unbroken_job(index, tmp_path, name, validates):
    from mlindex.integrations.lightning import DataModule

    endless, options = SETUPS[name]

    def data():
        val = (lambda: loader(index, endless=False)) if validates else None
        return DataModule(lambda: loader(index, endless=endless), val)

    whole, validated = fit(data(), tmp_path / "whole", **options)
    drawn = loader(index, endless=endless)
    most = options.get("limit_train_batches", 99)
    assert whole == epochs(drawn, 9, most)[: len(whole)]
    assert len(whole) == options.get("max_steps") or len(whole) == options["max_epochs"] * min(
        5, most
    )
    assert bool(validated) == validates
    assert all(len(set(seen)) == len(seen) == 19 for seen in validated[1:])
    for checkpoint in sorted((tmp_path / "whole").iterdir()):
        rest, _ = fit(data(), tmp_path / "again" / checkpoint.stem, checkpoint, **options)
        assert rest == whole[consumed(checkpoint) :], checkpoint.name
    if "accumulate_grad_batches" in options:
        assert {consumed(file) % 5 for file in tmp_path.glob("again/*/*")} <= {0, 2, 4}


@pytest.mark.parametrize("make", [positions, lambda i, size: loader(i, size, endless=False)])
@pytest.mark.parametrize("sizes", [(6, 2), (2, 6)])
def test_epochs_stay_whole_after_a_resume_with_another_batch_size(index, tmp_path, make, sizes):
    from mlindex.integrations.lightning import DataModule

    first, _ = fit(DataModule(lambda: make(index, sizes[0])), tmp_path, max_epochs=1)
    data = DataModule(lambda: make(index, sizes[1]))
    rest, _ = fit(data, tmp_path / "again", tmp_path / "step=2.ckpt", max_epochs=3)
    seen = [text for batch in first[:2] + rest for text in batch]
    assert [len(set(seen[n : n + 19])) for n in range(0, len(seen), 19)] == [19] * 3


@pytest.mark.parametrize("longer", [{"max_steps": 15}, {"max_epochs": 3}])
def test_a_job_that_stopped_or_failed_inside_an_epoch_finishes_that_epoch(index, tmp_path, longer):
    from mlindex.integrations.lightning import DataModule

    def job(*arguments, **options):
        return fit(DataModule(lambda: loader(index, endless=False)), *arguments, **options)[0]

    whole = epochs(loader(index, endless=False), 3)
    job(tmp_path, max_steps=7)
    assert job(tmp_path / "longer", tmp_path / "epoch=1-step=7.ckpt", **longer) == whole[7:]
    with pytest.raises(AssertionError):
        job(tmp_path / "failed", fails_at=7, **longer)
    assert job(tmp_path / "again", tmp_path / "failed/on_exception.ckpt", **longer) == whole[7:]


def test_a_bare_loader_resumes_by_steps_and_refuses_a_checkpoint_that_lightning_ignores(
    index, tmp_path
):
    whole, _ = fit(loader(index, endless=False), tmp_path, max_epochs=2)
    again = tmp_path / "again"
    assert (
        fit(loader(index, endless=False), again, tmp_path / "step=3.ckpt", max_epochs=2)[0]
        == whole[3:]
    )
    with pytest.raises((m.StateError, RuntimeError)) as caught:
        fit(loader(index, endless=False), again, tmp_path / "epoch=0-step=5.ckpt", max_epochs=2)
    assert "DataModule" in f"{caught.value.__context__} {caught.value}"


def test_mistakes_name_their_fix(index, tmp_path):
    from mlindex.integrations.lightning import DataModule

    with pytest.raises(m.ArgumentError, match="lambda: Loader"):
        DataModule(loader(index))
    with pytest.raises(m.ArgumentError, match="endless=False"):
        fit(DataModule(lambda: loader(index), lambda: loader(index)), tmp_path, max_steps=1)


@pytest.mark.parametrize("endless", [True, False])
def test_batches_whose_gradients_a_checkpoint_lacks_come_again(index, tmp_path, endless):
    from mlindex.integrations.lightning import DataModule

    def job(*arguments):
        data = DataModule(
            lambda: loader(index, 2, endless=endless), lambda: loader(index, endless=False)
        )
        return fit(data, *arguments, max_steps=8, accumulate_grad_batches=3, val_check_interval=2)

    whole, per_epoch = job(tmp_path / "whole")[0], 99 if endless else 10
    checkpoints = sorted((tmp_path / "whole").iterdir())
    assert {consumed(file) % per_epoch % 3 for file in checkpoints} >= {0, 1}
    for file in checkpoints:
        learnt = consumed(file) - consumed(file) % per_epoch % 3
        assert job(tmp_path / file.stem, file)[0] == whole[learnt:], file.name


def plain_loader(index, kind, workers):
    import numpy as np
    from torch.utils.data import DataLoader

    if kind == "records":
        sampler, dataset = m.MultiLevelBatchSampler(index, 4, endless=False), m.RecordDataset()
    else:
        drawing = {"sample_rate": 0.2, "generator": np.random.default_rng(0)}
        sampler, dataset = m.UniformWithReplacementSampler(num_samples=19, **drawing), index
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=texts, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["records", "poisson"])
def test_a_plain_dataloaders_short_epochs_are_new_ones_also_after_a_resume(
    index, tmp_path, kind, workers
):
    def job(checkpoint=None):
        data, folder = plain_loader(index, kind, workers), tmp_path / str(bool(checkpoint))
        return fit(data, folder, checkpoint, max_epochs=3, limit_train_batches=2)[0]

    reference, checkpoint = plain_loader(index, kind, 0), tmp_path / "False/epoch=0-step=2.ckpt"
    expected = [batch for _ in range(3) for batch in list(reference)[:2]]
    assert job() == expected
    assert job(checkpoint) == expected[2:]
