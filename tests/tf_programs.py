"""Six tf.data programs as people write them, and their data. With `training`, each shuffles and augments."""

import importlib.util
import io
import os

import numpy as np
from PIL import Image

from feedline_server.host.tensorflow import import_tensorflow
from tests.folders import save, write_examples

tf = import_tensorflow()
AUTOTUNE = tf.data.AUTOTUNE
COUNT, BATCH = 46, 4
CLASSES = ["cat", "dog", "owl"]


def picture(number):
    """Red grows to the right and green downwards, so that a crop's place shows. Blue tells the number."""
    rows, columns = np.indices((40, 48))
    return np.dstack([columns * 5, rows * 6, np.full_like(rows, number * 5)]).astype(np.uint8)


def write_data(root):
    records = []
    for number in range(COUNT):
        pixels = picture(number)
        Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=98)
        records.append({"image/encoded": jpeg.getvalue(), "image/class/label": number + 1})
        save(root / "photos" / CLASSES[number % 3] / f"{number:02}.jpg", pixels)
        save(root / "images" / f"{number:02}.png", pixels)
        save(root / "masks" / f"{number:02}.png", pixels[..., 0] // 80)
    for shard, part in enumerate((records[:10], records[10:31], records[31:])):
        write_examples(root / f"train-{shard:05}-of-00003", part)
    rows = [
        f"{number},{number / 4 if number % 5 else ''},{CLASSES[number % 3]},{number % 2}" for number in range(COUNT)
    ]
    (root / "table.csv").write_text("\n".join(["id,age,pet,survived", *rows]) + "\n")
    if "catalog" in PROGRAMS:
        write_catalog(root / "catalog")


def write_catalog(folder):
    import tensorflow_datasets as tfds

    label = tfds.features.ClassLabel(num_classes=COUNT)
    features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
    folder.mkdir()
    for shard, numbers in enumerate(np.array_split(range(COUNT), 2)):
        with tf.io.TFRecordWriter(str(folder / f"pets-train.tfrecord-{shard:05}-of-00002")) as writer:
            for number in numbers:
                writer.write(features.serialize_example({"image": picture(number), "label": number}))
    split = tfds.core.SplitInfo(name="train", shard_lengths=[COUNT // 2] * 2, num_bytes=0)
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=[split], supervised_keys=("image", "label"), check_data=False
    )


def imagenet(root, training):
    def parse(record):
        features = {
            "image/encoded": tf.io.FixedLenFeature([], tf.string),
            "image/class/label": tf.io.FixedLenFeature([], tf.int64, -1),
        }
        example = tf.io.parse_single_example(record, features)
        jpeg = example["image/encoded"]
        shape = tf.io.extract_jpeg_shape(jpeg)
        if training:
            begin, size, _ = tf.image.sample_distorted_bounding_box(
                shape,
                tf.zeros([1, 0, 4]),
                min_object_covered=0.1,
                aspect_ratio_range=(3 / 4, 4 / 3),
                area_range=(0.08, 1.0),
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
            window = tf.concat([begin[:2], size[:2]], 0)
        else:
            window = tf.stack([(shape[0] - 32) // 2, (shape[1] - 32) // 2, 32, 32])
        image = tf.image.resize(tf.io.decode_and_crop_jpeg(jpeg, window, channels=3), [16, 16])
        if training:
            image = tf.image.random_flip_left_right(image)
        return image, tf.cast(example["image/class/label"], tf.int32) - 1

    dataset = tf.data.Dataset.list_files(f"{root}/train-*", shuffle=training)
    dataset = dataset.interleave(tf.data.TFRecordDataset, cycle_length=2, num_parallel_calls=AUTOTUNE)
    if training:
        dataset = dataset.shuffle(1000).repeat()
    return dataset.map(parse, num_parallel_calls=AUTOTUNE).batch(BATCH).prefetch(AUTOTUNE)


def labelled_paths(root, training):
    def load(path):
        label = tf.argmax(tf.strings.split(path, os.path.sep)[-2] == CLASSES)
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), channels=3), [20, 20])
        return image, label

    def augment(image, label):
        return tf.image.random_brightness(tf.image.random_crop(image, [16, 16, 3]), 20), label

    dataset = tf.data.Dataset.list_files(f"{root}/photos/*/*", shuffle=False)
    if training:
        dataset = dataset.shuffle(COUNT, reshuffle_each_iteration=False)
    dataset = dataset.map(load, num_parallel_calls=AUTOTUNE)
    if training:
        dataset = dataset.cache().shuffle(1000).map(augment, num_parallel_calls=AUTOTUNE)
    return dataset.batch(BATCH).prefetch(AUTOTUNE)


def keras_folder(root, training):
    import keras

    dataset = keras.utils.image_dataset_from_directory(
        f"{root}/photos", image_size=(16, 16), batch_size=BATCH, shuffle=training, verbose=False
    )
    layers = [keras.layers.RandomFlip("horizontal"), keras.layers.RandomRotation(0.05), keras.layers.RandomZoom(0.2)]
    model = keras.Sequential([*layers, keras.layers.Rescaling(1 / 255)])
    return dataset.map(lambda x, y: (model(x, training=training), y), num_parallel_calls=AUTOTUNE).prefetch(AUTOTUNE)


def segmentation(root, training):
    def load(image_path, mask_path):
        image = tf.image.resize(tf.io.decode_png(tf.io.read_file(image_path), channels=3), [16, 16], "nearest")
        mask = tf.image.resize(tf.io.decode_png(tf.io.read_file(mask_path), channels=1), [16, 16], "nearest")
        if training and tf.random.uniform(()) > 0.5:
            image, mask = tf.image.flip_left_right(image), tf.image.flip_left_right(mask)
        return image, mask

    images, masks = (sorted(tf.io.gfile.glob(f"{root}/{folder}/*.png")) for folder in ("images", "masks"))
    dataset = tf.data.Dataset.zip(*map(tf.data.Dataset.from_tensor_slices, (images, masks)))
    if training:
        dataset = dataset.shuffle(1000)
    return dataset.map(load, num_parallel_calls=AUTOTUNE).batch(BATCH).prefetch(AUTOTUNE)


def csv_lines(root, training):
    def parse(line):
        *columns, label = tf.io.decode_csv(line, [0, -1.0, "", 0])
        return dict(zip(["id", "age", "pet"], columns, strict=True)), label

    dataset = tf.data.TextLineDataset(f"{root}/table.csv").skip(1)
    if training:
        dataset = dataset.shuffle(1000)
    return dataset.map(parse).batch(BATCH)


def catalog(root, training):
    import tensorflow_datasets as tfds

    def prepare(image, label):
        image = tf.image.resize(image, [16, 16]) / 255
        return tf.image.random_flip_left_right(image) if training else image, label

    builder = tfds.builder_from_directory(f"{root}/catalog")
    dataset = builder.as_dataset(split="train", shuffle_files=training, as_supervised=True)
    if training:
        dataset = dataset.shuffle(builder.info.splits["train"].num_examples)
    return dataset.map(prepare, num_parallel_calls=AUTOTUNE).batch(BATCH).prefetch(AUTOTUNE)


PROGRAMS = {program.__name__: program for program in (imagenet, labelled_paths, keras_folder, segmentation, csv_lines)}
if importlib.util.find_spec("tensorflow_datasets"):
    PROGRAMS["catalog"] = catalog


def pipelines_in(root):
    return {
        name + suffix: program(root, training)
        for name, program in PROGRAMS.items()
        for suffix, training in (("", True), ("_plain", False))
    }
