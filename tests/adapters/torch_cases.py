"""`feedline.torch` in one process. Run by test_frameworks.py."""

import copy
import io
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import functional

import feedline
from feedline.torch import DataLoader
from tests.adapters.expected import BAD_OF_100, READABLE, batch_ids, ids_of, joined, order
from tests.adapters.manual import run_section
from tests.adapters.torch_ranks import GUIDE, perfect

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def first(client, name, **arguments):
    """The loader's first batch, and the stream's."""
    return next(iter(DataLoader(client, name, batch_size=4, **arguments))), next(client.stream(name, batch_size=4))


def to_tensor(pixels):
    return torch.stack([functional.to_tensor(image) for image in pixels])


def test_images_are_those_of_torchvisions_to_tensor_and_normalize(client):
    batch, served = first(client, "train")
    images, labels = batch
    assert torch.equal(images, to_tensor(served.features))
    assert (images.is_contiguous(), labels.dtype, labels.tolist()) == (True, torch.int64, served.labels.tolist())
    assert (batch.ids.tolist(), batch.valid.dtype) == (served.ids.tolist(), torch.bool)
    normalized = functional.normalize(images, MEAN, STD)
    assert torch.equal(first(client, "train", mean=MEAN, std=STD)[0][0], normalized)
    halves = first(client, "train", mean=MEAN, std=STD, dtype=torch.bfloat16, memory_format=torch.channels_last)[0][0]
    assert torch.equal(halves, normalized.bfloat16())
    assert halves.is_contiguous(memory_format=torch.channels_last)


def test_it_has_what_loops_look_for_in_a_data_loader(client):
    loader = DataLoader(client, "train", batch_size=4, drop_last=True, num_workers=8, worker_init_fn=id, sampler=None)
    assert (len(loader), len(loader.dataset), loader.batch_size) == (5, 23, 4)
    assert loader.dataset.classes == ["class0", "class1", "class2"]
    assert len(loader.sampler) == 23
    loader.sampler.set_epoch(7)
    assert ids_of(loader) == batch_ids(client, "train", epoch=7)[:5]


@pytest.mark.parametrize("arguments", [{"images": ()}, {"dtype": torch.uint8, "memory_format": torch.channels_last}])
def test_tensors_are_made_without_a_copy(client, monkeypatch, arguments):
    received, take = [], feedline.Stream._next_in_epoch
    monkeypatch.setattr(feedline.Stream, "_next_in_epoch", lambda self: received.append(take(self)) or received[-1])
    images, labels = next(iter(DataLoader(client, "train", batch_size=4, **arguments)))
    assert [images.data_ptr(), labels.data_ptr()] == [array.ctypes.data for array in received[0]]


def test_tensors_that_are_kept_are_not_overwritten(client):
    loader = DataLoader(client, "large", batch_size=2, images=())
    kept = [(images, images.clone()) for _ in range(2) for images, _ in loader]
    assert all(torch.equal(*pair) for pair in kept)


def test_images_go_to_the_device_as_bytes_and_are_converted_there(client):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if isinstance(result := function(*args, **kwargs or {}), torch.Tensor) and result.ndim == 4:
                seen.append((result.device.type, result.dtype))
            return result

    with Watch():
        batch = first(client, "train", device="meta", mean=MEAN, std=STD)[0]
    assert (seen[0], seen[-1]) == (("meta", torch.uint8), ("meta", torch.float32))
    assert (batch.features.shape, batch.labels.device.type, batch.valid.device.type) == ((4, 3, 8, 8), "meta", "meta")


def test_every_kind_of_output_arrives_in_its_form(client):
    batch, served = first(client, "normalized")
    assert np.array_equal(batch.features, served.features.transpose(0, 3, 1, 2))
    batch, served = first(client, "views")
    assert all(map(torch.equal, batch.features, map(to_tensor, served.features)))
    assert [view.shape for view in batch.features] == [(4, 3, 8, 8), (4, 3, 6, 6)]
    for name, shape in [("masks", (4, 8, 8)), ("mixed", (4, 3))]:
        batch, served = first(client, name)
        assert (batch.features.shape, batch.labels.shape) == ((4, 3, 8, 8), shape)
        assert np.array_equal(batch.labels, served.labels)
    batch = list(DataLoader(client, "boxes", batch_size=4))[1]
    assert (batch.labels["boxes"].shape, batch.lengths["boxes"].tolist()) == ((2, 3, 4), [3, 2])
    batch = first(client, "text")[0].to("meta")
    assert (batch.features["word"], batch.features["big"].device.type, batch.labels) == (["a", "bé", "c"], "meta", None)


def test_buckets_arrive_as_images_and_a_loader_resumes_within_a_group(client):
    loader = DataLoader(client, "buckets", batch_size=3)
    batches = iter(loader)
    before = [next(batches), next(batches)]
    resumed = DataLoader(client, "buckets", batch_size=4)
    resumed.load_state_dict(loader.state_dict())
    after = list(resumed)
    assert [len(batch.ids) for batch in after] == [2, 4, 4, 4, 4, 4, 4]
    assert sorted(torch.cat([batch.ids for batch in before + after]).tolist()) == [*range(32)]
    assert {batch.features.shape[1:] for batch in after} == {(3, 4, 8), (3, 8, 4)}


def test_a_bad_sample_is_listed_and_left_out(target):
    with feedline.connect(target) as fresh, pytest.warns(feedline.BadSampleWarning):
        batches = list(DataLoader(fresh, "flawed", batch_size=8))
    assert sum(len(images) for images, _ in batches) == 96
    assert joined(batch.ids.tolist() for batch in batches) == READABLE
    assert [error.id for batch in batches for error in batch.errors] == BAD_OF_100


def test_a_transform_gets_whole_batches_and_the_state_follows(client):
    loader = DataLoader(client, "rows", batch_size=4, transform=lambda batch: {"ids": batch.ids.tolist()})
    assert [batch["ids"] for batch in islice(loader, 2)] == batch_ids(client)[:2]
    assert loader.state_dict()["position"] == 8


def test_a_dropped_loader_is_freed_without_the_garbage_collector(client):
    list(loader := DataLoader(client, "rows", batch_size=4))
    reading_ahead = weakref.ref(loader._passes._spare)
    del loader
    assert reading_ahead() is None


def test_a_batch_is_no_dict(client):
    batch = next(iter(DataLoader(client, "rows", batch_size=4)))
    with pytest.raises(TypeError, match=r"fields are in batch\.features"):
        batch["input_ids"]
    with pytest.raises(AttributeError, match=r"fields are in batch\.features"):
        batch.items()


def test_a_loader_is_no_dataset(client):
    loader = DataLoader(client, "rows", batch_size=4)
    for dataset in (loader, loader.dataset):
        with pytest.raises(feedline.InvalidRequestError, match="cannot be used as a dataset"):
            list(torch.utils.data.DataLoader(dataset))
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(loader)


def test_a_state_goes_through_torch_save(client):
    loader = DataLoader(client, "rows", batch_size=4, seed=2**63 + 1)
    before = ids_of(islice(loader, 2))
    torch.save(loader.state_dict(), file := io.BytesIO())
    resumed = DataLoader(client, "rows", batch_size=3)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert joined(before + ids_of(resumed)) == order(client, seed=2**63 + 1)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("taken", [2, 6, 7])
def test_it_resumes_where_torchdatas_loader_does(client, taken):
    def lengths_of_resumed_passes(make):
        loader, resumed = make(), make()
        list(islice(loader, taken))
        resumed.load_state_dict(loader.state_dict())
        return [sum(1 for _ in resumed) for _ in range(2)]

    theirs = lengths_of_resumed_passes(lambda: StatefulDataLoader(range(23), batch_size=4))
    assert lengths_of_resumed_passes(lambda: DataLoader(client, "rows", batch_size=4)) == theirs


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("train", {"mean": [0.5, 0.5]}, 'mean has 2 values, but "image" is uint8'),
        ("train", {"std": 0}, "std must not be 0"),
        ("train", {"images": "imag"}, 'did you mean "image"'),
        ("train", {"dtype": torch.uint8, "mean": 0.5}, "need a floating dtype"),
        ("train", {"drop_last": True, "remainder": "pad"}, "conflicts"),
        ("train", {"collate_fn": list}, "takes no collate_fn"),
        ("train", {"transform": "flip"}, "must be a function"),
        ("rows", {"mean": 0.5}, "no field was taken for one"),
    ],
)
def test_a_mistake_is_explained(client, name, arguments, message):
    with pytest.raises(feedline.InvalidRequestError, match=message):
        DataLoader(client, name, batch_size=4, **arguments)


def test_the_manuals_loop_trains_and_resumes(client):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(8 * 8 * 3, 3))
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "device": "cpu", "checkpoint": {}}
    assert run_section("Train", GUIDE, client=client, **names)["checkpoint"]["data"]["epoch"] == 3
    assert "images" not in run_section("Train", GUIDE, client=client, **names)  # It has resumed at the end.


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
@pytest.mark.parametrize("batch_size", [1, 8])
def test_the_manuals_predictions_are_right_with_bad_files(client, batch_size):
    validation = DataLoader(client, "flawed", batch_size=batch_size)
    names = run_section("Evaluate and predict", GUIDE, client=client, torch=torch, model=perfect, validation=validation)
    assert (names["accuracy"], sorted(names["predictions"])) == (1.0, READABLE)
