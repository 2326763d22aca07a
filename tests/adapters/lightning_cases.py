"""`feedline.torch` under Lightning. Run by test_frameworks.py."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline
from feedline.torch import DataLoader
from tests.adapters.expected import batch_ids
from tests.adapters.manual import run_section

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 3), [], []

    def training_step(self, batch):
        self.trained.append(batch.ids.tolist())
        features, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(features), labels)

    def validation_step(self, batch):
        self.validated += batch.ids[batch.valid].tolist()
        self.log("mean", batch.features.mean(), sync_dist=True)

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


def test_the_manuals_call_runs(client):
    module, trainer = Model(), lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
    module.layer = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(8 * 8 * 3, 3))
    run_section("Lightning", feedline=feedline, client=client, trainer=trainer, module=module, last_checkpoint=None)
    assert module.trained == batch_ids(client, "train", batch_size=64, epochs=2)
