"""The loaders' copies to a GPU."""

import numpy as np
import pytest

import feedline_server as fs
from tests.adapters.frameworks import require_packages
from tests.folders import numbered_folder
from tests.processes import run_python

pytestmark = pytest.mark.gpu
STREAM = {"batch_size": 16, "seed": 3}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture
def client(serve, tmp_path):
    return serve(fs.Pipeline(fs.ImageFolder(numbered_folder(tmp_path, 200)), [fs.RandomResizedCrop(224)]))


@pytest.mark.parametrize(("device", "pin_memory"), [("cuda", None), ("cuda", False), ("cpu", True)])
def test_pytorchs_batches_are_whole_although_the_gpu_lags_behind(client, device, pin_memory):
    require_packages("torch")
    import torch

    import feedline.torch

    loader = feedline.torch.DataLoader(client, mean=MEAN, std=STD, device=device, pin_memory=pin_memory, **STREAM)
    assert loader.pin_memory == (device == "cpu")
    batches = []
    for images, labels in loader:
        assert images.is_pinned() if device == "cpu" else images.is_cuda
        batches.append((images.to("cuda", non_blocking=True), labels.to("cuda", non_blocking=True)))
        torch.cuda._sleep(50_000_000)  # Cycles, for which the next copies wait while the loader goes on.
    for (images, labels), expected in zip(batches, client.stream(**STREAM), strict=True):
        assert labels.tolist() == expected.labels.tolist()
        normalized = (expected.features / 255 - MEAN) / STD
        np.testing.assert_allclose(images.permute(0, 2, 3, 1).cpu().numpy(), normalized, atol=1e-5)


def test_jaxs_batches_arrive_on_the_gpu(client, monkeypatch):
    require_packages("jax")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    code = f"""
import sys, numpy as np, feedline, feedline.jax
with feedline.connect(sys.argv[1]) as client:
    batches = list(feedline.jax.batches(client, **{STREAM}))
    for batch, expected in zip(batches, client.stream(**{STREAM}), strict=True):
        np.testing.assert_array_equal(batch.features[: len(expected.ids)], expected.features)
print(*{{batch.features.device.platform for batch in batches}})
"""
    assert run_python(code, client.server.target) == "gpu\n"
