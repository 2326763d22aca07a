"""`feedline.keras` on two ranks of PyTorch. Run by test_frameworks.py."""

import keras
import numpy as np
import pytest
import torch.distributed as dist

from feedline.keras import dataset
from tests.adapters.expected import READABLE, batch_ids, joined
from tests.adapters.torch_ranks import on_ranks


@pytest.mark.parametrize("has_distribution", [False, True])
def test_two_ranks_train_on_their_shares_and_count_each_readable_sample_once(target, has_distribution):
    @on_ranks(target)
    def _(client):
        if has_distribution:
            keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.0), "mae", metrics=["mae"])
        rows = dataset(client, "rows", batch_size=11)
        history = model.fit(rows, epochs=2, verbose=0).history
        assert history["mae"] == pytest.approx([np.mean([number - number % 3 for number in range(23)])] * 2)
        ranks = {"rank": dist.get_rank(), "world_size": 2}
        assert rows.ids.tolist() == joined(batch_ids(client, batch_size=11, epoch=1, **ranks))

        greens = keras.layers.Lambda(lambda images: images[:, 0, 0, 1:2])  # A photo's green is its id.
        model = keras.Sequential([keras.Input((8, 8, 3)), greens, keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(loss="mae", metrics=["mae"])
        exact = np.mean([number - number * 3 // 100 for number in READABLE])
        for batch_size in (10, 2):  # With 2, one batch has nothing readable.
            flawed = dataset(client, "flawed", batch_size=batch_size)
            assert model.evaluate(flawed, verbose=0) == pytest.approx([exact] * 2)
