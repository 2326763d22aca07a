"""`feedline.torch` under Lightning and Fabric, in one process. Run by test_frameworks.py."""

import os
from dataclasses import replace
from itertools import islice

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline
from feedline.torch import DataLoader
from tests.adapters.expected import batch_ids, ids_of
from tests.adapters.manual import run_section
from tests.adapters.torch_ranks import GUIDE

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self, inputs=1):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.trained, self.validated = torch.nn.Linear(inputs, 3), [], []

    def training_step(self, batch):
        self.trained.append(batch.ids.tolist())
        features, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(features.flatten(1)), labels)

    def validation_step(self, batch):
        self.validated += batch.ids.tolist()
        self.log("mean", batch.features.mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch.ids.tolist()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(client, checkpoint=None, validates=True, **options):
    options = {"enable_checkpointing": "callbacks" in options, "max_epochs": 3, **QUIET, **options}
    validation = DataLoader(client, "validation", batch_size=8) if validates else None
    train = DataLoader(client, "rows", batch_size=6, seed=4)
    lightning.Trainer(**options).fit(model := Model(), train, validation, ckpt_path=checkpoint)
    return model


def test_fit_trains_on_each_epoch_and_validates_on_every_sample(client):
    model = fit(client)
    assert model.trained == batch_ids(client, batch_size=6, seed=4, epochs=3)
    assert model.validated == [*range(16), *list(range(23)) * 3]  # It begins with a check of two batches.


def test_a_batch_that_a_transform_has_made_anew_keeps_its_weight(client):
    loader = DataLoader(client, "rows", batch_size=6, transform=lambda old: replace(old, features=2 * old.features))
    assert lightning.Trainer(**QUIET).validate(Model(), loader, verbose=False) == [{"mean": pytest.approx(22)}]


def test_epochs_that_are_cut_short_get_new_orders(client):
    expected = [batch_ids(client, batch_size=6, seed=4, epoch=epoch)[0] for epoch in range(3)]
    assert fit(client, limit_train_batches=1).trained == expected


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=["steps", "epochs"])
def test_a_run_resumes_at_the_next_sample_from_any_checkpoint(client, tmp_path, when, validates):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken = fit(client, validates=validates, callbacks=[saving])
    for step in (1, 3, 4, 6, 8) if "every_n_train_steps" in when else (4, 8):
        resumed = fit(client, tmp_path / f"step={step}.ckpt", validates)
        assert resumed.trained == unbroken.trained[step:], step
        assert torch.equal(resumed.layer.weight, unbroken.layer.weight)


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_overfit_batches_repeats_the_first_batches_and_predict_misses_no_sample(client, in_a_hook):
    def loader():
        return DataLoader(client, "rows", batch_size=6, seed=4, drop_last=True)

    model, trainer = Model(), lightning.Trainer(max_epochs=3, overfit_batches=2, enable_checkpointing=False, **QUIET)
    if in_a_hook:  # Lightning records the arguments of loaders that are made there, and rebuilds them from those.
        model.train_dataloader = model.predict_dataloader = loader
    trainer.fit(model, None if in_a_hook else loader())
    assert model.trained == [list(range(6)), list(range(6, 12))] * 3
    predicted = lightning.Trainer(**QUIET).predict(model, None if in_a_hook else loader())
    assert predicted == batch_ids(client, batch_size=6, seed=4)


def test_lightning_does_not_advise_more_workers(client, monkeypatch, recwarn):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    fit(client, max_epochs=1)
    assert not [warning for warning in recwarn if "workers" in str(warning.message)]
    lightning.Trainer(**QUIET).predict(Model(), torch.utils.data.DataLoader([], collate_fn=list))
    assert [warning for warning in recwarn if "workers" in str(warning.message)]


def test_fabric_saves_the_state_and_does_not_count_the_epochs_anew(client, tmp_path):
    fabric = lightning.Fabric(accelerator="cpu")
    first, resumed = (fabric.setup_dataloaders(DataLoader(client, "rows", batch_size=4)) for _ in range(2))
    seen = ids_of(first) + ids_of(islice(first, 2))
    fabric.save(tmp_path / "checkpoint", {"data": first})
    fabric.load(tmp_path / "checkpoint", {"data": resumed})
    next(iter(resumed))
    assert (len(resumed), resumed.sampler.epoch) == (6, 1)
    assert seen + ids_of(resumed) + ids_of(resumed) == batch_ids(client, epochs=3)


def test_the_manuals_call_runs(client):
    module, trainer = Model(8 * 8 * 3), lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
    names = {"feedline": feedline, "client": client, "trainer": trainer, "module": module, "last_checkpoint": None}
    run_section("Lightning and Fabric", GUIDE, **names)
    assert module.trained == batch_ids(client, "train", batch_size=64, epochs=2)
