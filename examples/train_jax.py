"""Trains a small network with JAX, on all devices, on what `feedline serve photos/` serves. Kill it and start it again:
it goes on.

python examples/train_jax.py localhost:50051 out/jax
"""

import json
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline.jax

Kernels = list[Any]


def network(classes: int) -> Kernels:
    rng = np.random.default_rng(0)
    return [0.1 * rng.standard_normal(shape, np.float32) for shape in ((4, 4, 3, 16), (3, 3, 16, 32), (32, classes))]


def scores(kernels: Kernels, images: jax.Array) -> jax.Array:
    hidden, layout = images.astype(jnp.float32) / 64 - 2, ("NHWC", "HWIO", "NHWC")
    for kernel, strides in zip(kernels, [(4, 4), (2, 2)], strict=False):
        hidden = jax.nn.relu(jax.lax.conv_general_dilated(hidden, kernel, strides, "SAME", dimension_numbers=layout))
    return hidden.max((1, 2)) @ kernels[-1]


def learn(kernels: Kernels, images: jax.Array, labels: jax.Array, valid: jax.Array) -> Kernels:
    def loss(kernels: Kernels) -> jax.Array:
        likelihoods = jnp.take_along_axis(jax.nn.log_softmax(scores(kernels, images)), labels[:, None], 1)
        return -(likelihoods[:, 0] * valid).mean()

    return [kernel - 0.05 * gradient for kernel, gradient in zip(kernels, jax.grad(loss)(kernels), strict=True)]


def count(kernels: Kernels, images: jax.Array, labels: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.stack([((scores(kernels, images).argmax(1) == labels) & valid).sum(), valid.sum()])


def save(kernels: Kernels, state: dict[str, Any], path: Path) -> None:
    """One file, replaced in one step, so that the weights and the place in the data always belong together."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(partial := path.with_suffix(".partial.npz"), json.dumps(state), *kernels)
    partial.replace(path)


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--epochs", default=5)
@click.option("--batch-size", default=32, help="Over all devices.")
@click.option("--save-every", default=10, help="Steps.")
def main(target: str, folder: Path, epochs: int, batch_size: int, save_every: int) -> None:
    """Train on the server at TARGET, with a checkpoint in FOLDER."""
    sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    with feedline.connect(target) as client:
        held_out = next((name for name in client.pipelines() if name != "train"), "train")
        # Sharded batches need one shape, so short ones are padded with rows where `batch.valid` is false.
        train = feedline.jax.batches(client, "train", batch_size=batch_size, sharding=sharding, remainder="pad")
        validation = feedline.jax.batches(client, held_out, batch_size=batch_size, sharding=sharding, remainder="pad")

        kernels = network(len(train.info.classes or ()))
        if (checkpoint := folder / "checkpoint.npz").exists():
            with np.load(checkpoint) as saved:
                state, *kernels = saved.values()
            train.load_state_dict(json.loads(str(state)))

        for epoch in range(train.epoch, epochs):
            for batch in train:
                kernels = jax.jit(learn)(kernels, *batch, batch.valid)
                if (batch.step + 1) % save_every == 0:
                    save(kernels, train.state_dict(), checkpoint)
            right, total = jnp.stack([jax.jit(count)(kernels, *batch, batch.valid) for batch in validation]).sum(0)
            print(f"Epoch {epoch}: {right} of {total} right in {held_out}", flush=True)
            save(kernels, train.state_dict(), checkpoint)


if __name__ == "__main__":
    main()
