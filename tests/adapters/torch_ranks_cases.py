"""`feedline.torch` on several ranks: in plain loops, and under Lightning and Fabric. Run by test_frameworks.py."""

from itertools import islice

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import feedline
from feedline.torch import DataLoader
from tests.adapters.expected import READABLE, batch_ids, ids_of, joined, order
from tests.adapters.lightning_cases import QUIET, Model, fit
from tests.adapters.torch_ranks import die, from_all, numbers_in, on_ranks, weights


def global_batches(batches):
    return [first + second for first, second in zip(*from_all(ids_of(batches)), strict=True)]


def as_numbers(batch):
    batch.features = numbers_in(batch.features).float()
    return batch


def test_four_ranks_get_nine_samples_once_and_equally_many_batches(target):
    @on_ranks(target, 4)
    def ranks(client):
        return [features[:, 0].tolist() for features, _ in DataLoader(client, "9_rows", batch_size=2)]

    assert sorted(joined(joined(ranks))) == list(range(9))
    assert all(len(batches) == 2 and all(batches) for batches in ranks)


def test_ddp_trains_and_evaluates_on_uneven_counts_and_bad_files(target):
    @on_ranks(target)
    def _(client):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 3))
        for batch_size in (4, 11):  # With 11, full steps would leave one sample for the last.
            loader = DataLoader(client, "rows", batch_size=batch_size)
            for features, labels in loader:
                torch.nn.functional.cross_entropy(model(features), labels).backward()
            seen = joined(features[:, 0].tolist() for features, _ in loader)
            assert sorted(joined(from_all(seen))) == list(range(23))
        seen = joined(numbers_in(images).tolist() for images, _ in DataLoader(client, "flawed", batch_size=10))
        assert sorted(joined(from_all(seen))) == READABLE
        with pytest.raises(feedline.InvalidRequestError, match='remainder="pad"'):
            next(iter(DataLoader(client, "9_rows", batch_size=1)))


def test_ranks_stay_in_step_through_a_late_group_a_peek_and_another_world_size(target):
    @on_ranks(target, joins_group=False)
    def _(client):
        loader = DataLoader(client, "rows", batch_size=2)
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            next(iter(loader))
        assert global_batches(islice(loader, 3)) == batch_ids(client)[:3]
        assert joined(global_batches(loader)) == order(client, epoch=1)

        first, third = (DataLoader(client, "rows", batch_size=4, rank=0, world_size=1) for _ in range(2))
        second = DataLoader(client, "rows", batch_size=2)
        seen = ids_of(islice(first, 2))
        second.load_state_dict(first.state_dict())
        seen += global_batches(second) + global_batches(islice(second, 3))
        third.load_state_dict(second.state_dict())
        assert seen + ids_of(third) == batch_ids(client, epochs=2)


def test_ranks_that_disagree_get_an_error(target):
    @on_ranks(target)
    def _(client):
        rank = dist.get_rank()
        with pytest.raises(feedline.StateMismatchError, match="disagree on the seed"):
            DataLoader(client, "rows", batch_size=2, seed=rank)
        with pytest.raises(feedline.StateMismatchError, match="disagree on the pipeline"):
            DataLoader(client, ["rows", "more_rows"][rank], batch_size=2)
        loader = DataLoader(client, "rows", batch_size=2)
        with pytest.raises(feedline.StateMismatchError, match="disagree on where to start"):
            loader.load_state_dict(loader.state_dict() | {"position": 4 * rank})


def test_the_workers_of_pytorchs_loader_do_not_each_read_everything(target):
    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from DataLoader(feedline.connect(target), "rows", batch_size=4)

    with pytest.raises(feedline.InvalidRequestError, match="2 workers would read the same samples"):
        list(torch.utils.data.DataLoader(Samples(), num_workers=2, multiprocessing_context="fork"))


def test_lightning_shares_the_data_once_and_a_plain_validation_step_is_exact(target):
    @on_ranks(target, joins_group=False)
    def _(client):
        model = fit(client, strategy="ddp", devices=2, max_epochs=1, num_sanity_val_steps=0)
        assert model.trained == batch_ids(client, batch_size=6, seed=4, rank=dist.get_rank(), world_size=2)
        assert sorted(joined(from_all(model.validated))) == list(range(23))

        trainer = lightning.Trainer(strategy="ddp", devices=2, enable_checkpointing=False, **QUIET)
        [metrics] = trainer.validate(model := Model(), DataLoader(client, "341_rows", batch_size=10), verbose=False)
        assert sorted(joined(from_all(model.validated))) == list(range(341))
        assert metrics["mean"] == pytest.approx(170, abs=1e-3)
        trainer.validate(model := Model(), DataLoader(client, "flawed", batch_size=10), verbose=False)
        assert sorted(joined(from_all(model.validated))) == READABLE
        for batch_size in (10, 2):  # With 2, one batch has nothing readable.
            loader = DataLoader(client, "flawed", batch_size=batch_size, transform=as_numbers)
            assert trainer.validate(Model(), loader, verbose=False) == [{"mean": pytest.approx(sum(READABLE) / 96)}]
        predicted = trainer.predict(model, DataLoader(client, "341_rows", batch_size=10))
        assert sorted(joined(joined(from_all(predicted)))) == list(range(341))

        model = fit(client, validates=False, strategy="ddp", devices=2, max_epochs=2, overfit_batches=1)
        assert from_all(model.trained) == [[list(range(6))] * 2, [list(range(6, 12))] * 2]


def test_fabric_shares_the_data_once(target):
    @on_ranks(target, joins_group=False)
    def _(client):
        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        loader = fabric.setup_dataloaders(DataLoader(client, "rows", batch_size=2))
        assert len(loader) == 6
        assert global_batches(loader) + global_batches(loader) == batch_ids(client, epochs=2)


def test_lightning_killed_within_an_epoch_ends_with_the_same_bits(target, tmp_path):
    def train(client, folder, *callbacks, checkpoint=None):
        model = Model(8 * 8 * 3)
        saving = ModelCheckpoint(tmp_path / folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=3, callbacks=[saving, *callbacks], **QUIET)
        loader = DataLoader(client, "flawed_train", batch_size=11, transform=unnamed)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return weights(model), model.trained

    def unnamed(batch):
        batch.features = batch.features["pixel_values"]
        return batch

    killer = LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == 9 and die())
    unbroken = on_ranks(target)(lambda client: train(client, "unbroken"))
    on_ranks(target, killed=True)(lambda client: train(client, "killed", killer))
    resumed = on_ranks(target)(lambda client: train(client, "killed", checkpoint=tmp_path / "killed/step=8.ckpt"))
    assert resumed == [(bits, trained[8:]) for bits, trained in unbroken]
