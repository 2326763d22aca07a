"""`feedline.torch` under Accelerate. Run by test_frameworks.py."""

from itertools import islice

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration

import feedline
from feedline.torch import DataLoader
from tests.adapters.expected import READABLE, batch_ids, ids_of, joined
from tests.adapters.manual import run_section
from tests.adapters.torch_ranks import GUIDE, die, from_all, numbers_in, on_ranks, weights


def linear_schedule(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))


def test_the_usual_recipe_has_the_lengths_and_the_schedule_of_pytorchs_loader(target):
    @on_ranks(target, joins_group=False)
    def _(client):
        accelerator = Accelerator(cpu=True)

        def follow_the_recipe(loader):
            optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
            schedule = linear_schedule(optimizer, 3 * len(loader))
            optimizer, loader, schedule = accelerator.prepare(optimizer, loader, schedule)
            rates = []
            for _ in range(3):
                for _ in loader:
                    rates += schedule.get_last_lr()
                    optimizer.step()
                    schedule.step()
            return len(loader), rates

        steps, rates = follow_the_recipe(DataLoader(client, "more_rows", batch_size=13))
        assert (steps, rates) == follow_the_recipe(torch.utils.data.DataLoader(range(200), batch_size=13))
        assert (len(rates), min(rates) > 0) == (24, True)

        loader = accelerator.prepare_data_loader(DataLoader(client, "rows", batch_size=3))
        assert accelerator.prepare(loader) is loader
        assert ids_of(loader) == batch_ids(client, batch_size=3, rank=accelerator.process_index, world_size=2)


@pytest.mark.parametrize("world_size", [1, 2])
def test_accumulate_syncs_at_the_last_batch(target, world_size):
    @on_ranks(target, world_size)
    def _(client):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=5)
        train = DataLoader(client, "1000_rows", batch_size=32 // world_size, shuffle=True)
        train, other, live = accelerator.prepare(
            train, DataLoader(client, "rows"), DataLoader(client, "live", batch_size=4, rank=0, world_size=1)
        )

        def synced(loader):
            for number, _ in enumerate(loader, 1):
                with accelerator.accumulate():
                    if accelerator.sync_gradients:
                        yield number
                if number == 3:
                    list(islice(other, 2))  # An inner loop that is cut short must not hide the outer one.

        assert [list(synced(train)) for _ in range(2)] == [[5, 10, 15, 20, 25, 30, 32]] * 2
        assert list(synced(live)) == [3]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_gather_for_metrics_gives_each_readable_sample_once(target, world_size):
    @on_ranks(target, world_size)
    def _(client):
        accelerator = Accelerator(cpu=True)
        gather = accelerator.gather_for_metrics  # A name that is bound before `prepare` is Accelerate's own method.
        loader = accelerator.prepare(DataLoader(client, "341_rows", batch_size=10))
        assert joined(gather(features)[:, 0].tolist() for features, _ in loader) == list(range(341))

        for name, batch_size, options, expected in [
            ("341_rows", 10, {}, list(range(341))),
            ("3_rows", 1, {}, [0, 1, 2]),
            ("3_rows", 4, {"shuffle": True}, [0, 1, 2]),
            ("flawed", 10, {}, READABLE),
            ("flawed", 7, {"shuffle": True}, READABLE),
            ("flawed", 2, {"remainder": "keep"}, READABLE),
        ]:
            rows, texts, losses = [], [], []
            for features, labels in accelerator.prepare(DataLoader(client, name, batch_size=batch_size, **options)):
                numbers = numbers_in(features) if name == "flawed" else features[:, 0].long()
                gathered, gathered_labels = accelerator.gather_for_metrics((numbers, labels))
                assert len(gathered) == len(gathered_labels)
                rows += gathered.tolist()
                texts += accelerator.gather_for_metrics([str(number) for number in numbers.tolist()])
                losses += accelerator.gather_for_metrics(numbers.float().mean().repeat(batch_size)).tolist()
            assert (sorted(rows) if options.get("shuffle") else rows) == expected, (name, options)
            assert (list(map(int, texts)), len(losses)) == (rows, len(rows))
            assert not options or sum(losses) == pytest.approx(sum(rows))

        tokens, means = [], []
        for batch in accelerator.prepare(DataLoader(client, "rows", batch_size=5)):
            tokens += accelerator.gather_for_metrics(batch.ids.repeat(2)).tolist()
            means.append(accelerator.gather_for_metrics(batch.features.mean()))
        assert (sorted(tokens), len({mean.shape for mean in means})) == (sorted([*range(23)] * 2), 1)


def test_evaluation_batches_have_one_size_and_their_fillers_come_last(target):
    @on_ranks(target, 3)
    def _(client):
        accelerator = Accelerator(cpu=True)
        for batch_size in (10, 7, 9):  # The last step has 11, 5 and 17 samples.
            loader = accelerator.prepare(DataLoader(client, "341_rows", batch_size=batch_size))
            gathered = joined(accelerator.gather(features)[:, 0].tolist() for features, _ in loader)
            assert (gathered[:341], len(gathered)) == (list(range(341)), len(loader) * 3 * batch_size)
        loader = accelerator.prepare(DataLoader(client, "flawed", batch_size=10))
        assert {len(images) for images, _ in loader} == {10}
        loader = accelerator.prepare(DataLoader(client, "3_rows", batch_size=2))
        for _ in loader:  # A sum is not per row, and the last rank has only fillers.
            assert accelerator.gather_for_metrics(torch.tensor(accelerator.process_index)).tolist() == [0, 1]
            assert len(accelerator.gather_for_metrics(torch.zeros(5))) == 15
        assert len(accelerator.gather_for_metrics(torch.zeros(2))) == 6


def test_groups_that_end_in_short_steps_give_each_sample_once_and_the_whole_schedule(target):
    @on_ranks(target, joins_group=False)
    def _(client):
        accelerator = Accelerator(cpu=True)
        for shuffle, batch_size in ((True, 3), (False, 3), (False, 4)):  # A group has 8 samples.
            loader = DataLoader(client, "buckets", batch_size=batch_size, shuffle=shuffle)
            length, loader, ids = len(loader), accelerator.prepare(loader), []
            for batch in loader:
                ids += accelerator.gather_for_metrics(batch.ids).tolist()
                assert len(set(from_all(batch.features.shape[1:]))) == 1
            assert (sorted(ids), length) == ([*range(32)], 2 * len(loader))


def test_skip_first_batches_is_a_seek(target):
    @on_ranks(target)
    def _(client):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(client, "rows", batch_size=2))
        expected = batch_ids(client, batch_size=2, epochs=2, rank=accelerator.process_index, world_size=2)
        rest = accelerator.skip_first_batches(loader, 4)
        ends = [(batch.ids.tolist(), accelerator.gradient_state.end_of_dataloader) for batch in rest]
        assert (len(rest), ends, loader.stats().batches) == (2, [(expected[4], False), (expected[5], True)], 2)
        assert ids_of(loader) == expected[6:]


@pytest.mark.parametrize(
    ("resume", "steps"),
    [
        (lambda accelerator, loader: loader, 4),  # The loop takes step 4 for the start of epoch 1.
        (lambda accelerator, loader: loader.epoch or loader, 0),
        (lambda accelerator, loader: loader.set_epoch(0) or loader, 0),
        (lambda accelerator, loader: accelerator.skip_first_batches(loader, 4), 0),
    ],
)
def test_a_state_from_the_last_batch_gives_an_empty_pass_only_to_a_loop_that_expects_it(target, resume, steps):
    @on_ranks(target, 1)
    def _(client):
        accelerator = Accelerator(cpu=True)
        first, resumed = accelerator.prepare(*(DataLoader(client, "rows", batch_size=6) for _ in range(2)))
        resumed.load_state_dict([first.state_dict() for _ in first][-1])
        assert ids_of(resume(accelerator, resumed)) == batch_ids(client, batch_size=6, epoch=1)[:steps]


@pytest.mark.parametrize(("other", "first_id"), [("rows", 0), ("3_rows", 20)])
def test_an_unshuffled_pass_that_was_cut_short_is_resumed_only_if_it_may_be_training(target, tmp_path, other, first_id):
    @on_ranks(target, 1)
    def _(client):
        accelerator = Accelerator(cpu=True)
        _, loader = accelerator.prepare(DataLoader(client, other), DataLoader(client, "341_rows", batch_size=10))
        list(islice(loader, 2))
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert joined(ids_of(loader)) == list(range(first_id, 341))


def test_what_cannot_be_served_rightly_is_refused(target):
    @on_ranks(target)
    def _(client):
        early = DataLoader(client, "rows", batch_size=2)
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        schedule = linear_schedule(optimizer, len(early))
        accelerator = Accelerator(cpu=True)
        with pytest.raises(feedline.InvalidRequestError, match="Make the Accelerator first"):
            list(accelerator.prepare(early, optimizer, schedule)[0])

        unprepared = DataLoader(client, "rows", batch_size=2)
        assert len(next(iter(unprepared)).ids) == 2
        with pytest.raises(feedline.InvalidRequestError, match=r"accelerator\.prepare"):
            list(unprepared)
        assert len(joined(ids_of(DataLoader(client, "rows", batch_size=2, rank=0, world_size=1)))) == 23

        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
        with pytest.raises(feedline.InvalidRequestError, match="split_batches"):
            accelerator.prepare(DataLoader(client, "rows", batch_size=2))


def test_a_run_killed_within_an_epoch_ends_with_the_same_bits(target, tmp_path):
    def train(client, folder, dies_at=None, resumes_at=None, skips=False):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(8 * 8 * 3, 3))
        loader, optimizer = DataLoader(client, "flawed_train", batch_size=11), torch.optim.Adam(model.parameters())
        parts = accelerator.prepare(model, optimizer, loader, linear_schedule(optimizer, 3 * len(loader)))
        model, optimizer, loader, schedule = parts
        if resumes_at:
            accelerator.load_state(tmp_path / folder / str(resumes_at))
        step = resumes_at or 0
        first_epoch, skipped = divmod(step, len(loader)) if skips else (loader.epoch, 0)
        for epoch in range(first_epoch, 3):
            batches = accelerator.skip_first_batches(loader, skipped) if skips and epoch == first_epoch else loader
            for features, labels in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.cross_entropy(model(features["pixel_values"]), labels))
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
                if (step := step + 1) == dies_at:
                    die()
                if accelerator.sync_gradients and dies_at:
                    accelerator.save_state(tmp_path / folder / str(step))
        assert step == 15
        return weights(model)

    unbroken = on_ranks(target)(lambda client: train(client, "unbroken"))
    on_ranks(target, killed=True)(lambda client: train(client, "killed", dies_at=8))

    @on_ranks(target)
    def resumed(client):
        return [train(client, "killed", resumes_at=step, skips=skips) for step in (7, 5) for skips in (False, True)]

    assert resumed == [[bits] * 4 for bits in unbroken]


def test_the_manuals_loop_runs(target, tmp_path):
    @on_ranks(target)
    def _(client):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(8 * 8 * 3, 3))
        names = {"feedline": feedline, "torch": torch, "client": client, "model": model, "folder": tmp_path}
        names |= {"accelerator": Accelerator(cpu=True), "optimizer": torch.optim.SGD(model.parameters())}
        names = run_section("Accelerate", GUIDE, **names, resuming=False)
        assert (len(names["labels"]), from_all(names["train"].epoch)) == (23, [3, 3])
