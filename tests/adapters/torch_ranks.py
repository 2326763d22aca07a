"""What each of two processes under torchrun checks. Run by test_frameworks.py."""

import sys
from itertools import islice

import pytest
import torch
import torch.distributed as dist

import feedline
from tests.adapters.expected import batch_ids, ids_of, joined, order


def from_all(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def global_batches(batches):
    return [first + second for first, second in zip(*from_all(ids_of(batches)), strict=True)]


def check_training_and_evaluating_on_an_uneven_count(client):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 3))
    # With 11 a rank, the last step has one sample, and so only a filler for rank 1.
    for batch_size in (4, 11):
        loader, seen = feedline.torch.DataLoader(client, "rows", batch_size=batch_size), torch.zeros(23)
        for batch in loader:
            torch.nn.functional.cross_entropy(model(batch.features), batch.labels).backward()
        for batch in loader:
            seen[batch.features[batch.valid, 0].long()] += 1
        dist.all_reduce(seen)
        assert seen.tolist() == [1] * 23


def check_a_peek_by_one_rank_and_a_pass_cut_short(client):
    loader = feedline.torch.DataLoader(client, "rows", batch_size=2)
    if dist.get_rank() == 0:
        next(iter(loader))
    assert global_batches(islice(loader, 3)) == batch_ids(client)[:3]
    assert joined(global_batches(loader)) == order(client, epoch=1)


def check_resuming_with_another_world_size(client):
    def alone():
        return feedline.torch.DataLoader(client, "rows", batch_size=4, rank=0, world_size=1)

    first, second, third = alone(), feedline.torch.DataLoader(client, "rows", batch_size=2), alone()
    seen = ids_of(islice(first, 2))
    second.load_state_dict(first.state_dict())
    seen += global_batches(second) + global_batches(islice(second, 3))
    third.load_state_dict(second.state_dict())
    assert seen + ids_of(third) == batch_ids(client, epochs=2)


def check_disagreements(client):
    rank = dist.get_rank()
    with pytest.raises(feedline.StateMismatchError, match="disagree on the seed"):
        feedline.torch.DataLoader(client, "rows", batch_size=2, seed=rank)
    with pytest.raises(feedline.StateMismatchError, match="disagree on the pipeline"):
        feedline.torch.DataLoader(client, ["rows", "more_rows"][rank], batch_size=2)
    loader = feedline.torch.DataLoader(client, "rows", batch_size=2)
    with pytest.raises(feedline.StateMismatchError, match="disagree on where to start"):
        loader.load_state_dict(loader.state_dict() | {"position": 4 * rank})


def check_lightning(client):
    from tests.adapters.lightning_cases import fit

    model = fit(client, strategy="ddp", devices=2, max_epochs=1, num_sanity_val_steps=0)
    assert model.trained == batch_ids(client, batch_size=6, seed=4, rank=dist.get_rank(), world_size=2)
    assert sorted(joined(from_all(model.validated))) == list(range(23))


with feedline.connect(sys.argv[1]) as client:
    made_early = feedline.torch.DataLoader(client, "rows", batch_size=2)
    dist.init_process_group("gloo")
    assert global_batches(made_early) == batch_ids(client)
    check_training_and_evaluating_on_an_uneven_count(client)
    check_a_peek_by_one_rank_and_a_pass_cut_short(client)
    check_resuming_with_another_world_size(client)
    check_disagreements(client)
    assert not {"jax", "keras", "lightning", "tensorflow", "torchvision"} & set(sys.modules)
    check_lightning(client)
    dist.destroy_process_group()
    print("All checks passed")
