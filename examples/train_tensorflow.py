"""Trains a small network in a TensorFlow loop on what `feedline serve photos/` serves. Kill it and start it again: it
goes on.

python examples/train_tensorflow.py localhost:50051 out/tensorflow
"""

import json
from pathlib import Path
from typing import Any

import click
import tensorflow as tf

import feedline.tensorflow


class Network(tf.Module):  # type: ignore[misc]
    def __init__(self, classes: int) -> None:
        shapes = (4, 4, 3, 16), (3, 3, 16, 32), (32, classes)
        self.kernels = [tf.Variable(0.1 * tf.random.stateless_normal(shape, (0, 0))) for shape in shapes]

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        hidden = tf.cast(images, tf.float32) / 64 - 2
        for kernel, stride in zip(self.kernels, (4, 2), strict=False):
            hidden = tf.nn.relu(tf.nn.conv2d(hidden, kernel, stride, "SAME"))
        return tf.reduce_max(hidden, (1, 2)) @ self.kernels[-1]

    def learn(self, images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(weights * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self(images)))
        for kernel, gradient in zip(self.kernels, tape.gradient(loss, self.kernels), strict=True):
            kernel.assign_sub(0.05 * gradient)


def evaluate(model: Network, dataset: Any) -> str:
    right = count = 0.0
    for images, labels, weights in dataset:
        right += tf.reduce_sum(weights[tf.argmax(model(images), 1) == labels])
        count += tf.reduce_sum(weights)
    return f"{right:.0f} of {count:.0f} right"


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--epochs", default=5)
@click.option("--batch-size", default=32)
@click.option("--save-every", default=10, help="Steps.")
def main(target: str, folder: Path, epochs: int, batch_size: int, save_every: int) -> None:
    """Train on the server at TARGET, with checkpoints in FOLDER."""
    with feedline.connect(target) as client:
        pipelines = client.pipelines()
        held_out = next((name for name in pipelines if name != "train"), "train")
        model, data = Network(len(pipelines["train"].classes or ())), tf.Variable("null")
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model, data=data), folder, max_to_keep=2)
        manager.restore_or_initialize()

        state = json.loads(data.numpy())
        train = feedline.tensorflow.dataset(client, "train", batch_size=batch_size, epochs=epochs, state=state)
        learn = tf.function(model.learn)
        for steps, batch in enumerate(train.prefetch(2), 1):
            learn(*batch)
            if steps % save_every == 0 or steps == len(train):
                data.assign(json.dumps(train.state_dict(steps)))  # Only the loop knows how many batches it has used.
                manager.save()
        print(evaluate(model, feedline.tensorflow.dataset(client, held_out, batch_size=batch_size)), "in", held_out)


if __name__ == "__main__":
    main()
