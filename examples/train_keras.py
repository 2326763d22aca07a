"""Trains a small network with Keras on what `feedline serve photos/` serves. Kill it and start it again: it goes on.

KERAS_BACKEND=jax python examples/train_keras.py localhost:50051 out/keras
"""

from pathlib import Path

import click
import keras
from keras import layers

import feedline.keras


def network(classes: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Rescaling(1 / 64, offset=-2),
            layers.Conv2D(16, 4, strides=4, activation="relu"),
            layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            layers.GlobalMaxPooling2D(),
            layers.Dropout(0.1, seed=0),  # Without a seed it would use PyTorch's own generator, which is not saved.
            layers.Dense(classes, activation="softmax"),
        ]
    )


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--epochs", default=5)
@click.option("--batch-size", default=32)
@click.option("--save-every", default=10, help="Steps.")
def main(target: str, folder: Path, epochs: int, batch_size: int, save_every: int) -> None:
    """Train on the server at TARGET, with a backup in FOLDER."""
    with feedline.connect(target) as client:
        held_out = next((name for name in client.pipelines() if name != "train"), "train")
        train = feedline.keras.dataset(client, "train", batch_size=batch_size)
        validation = feedline.keras.dataset(client, held_out, batch_size=batch_size)

        keras.utils.set_random_seed(0)
        model = network(len(train.info.classes or ()))
        model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
        backup = feedline.keras.BackupAndRestore(train, folder, save_freq=save_every, delete_checkpoint=False)
        model.fit(train, epochs=epochs, validation_data=validation, callbacks=[backup], verbose=2)

        scores, labels, ids = feedline.keras.predict(model, validation)
        is_right = scores.argmax(1) == labels
        print(f"{is_right.sum()} of {len(ids)} right in {held_out}")
        print("Some mistakes:", *client.keys(held_out, ids[~is_right][:3]))


if __name__ == "__main__":
    main()
