"""One tf.data program for ImageNet's TFRecords: served unchanged, in the trainer's process, and by tf.data service.

The last row does the same job with Feedline's built-in steps.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml

from benchmarks import photos
from benchmarks.peers.tf_data import consume, through_service, train_recipe
from benchmarks.processes import cap_memory
from benchmarks.race import Batches, race, race_options
from benchmarks.recipe import BATCH_SIZE, SIDE
from benchmarks.tables import write_records
from benchmarks.trainer import feedline_batches
from feedline_server.host.tensorflow import import_tensorflow

_FILE = """
import sys
sys.path.append({project!r})
from benchmarks.tf_data import imagenet
pipelines = {{"train": imagenet({records!r})}}
"""


def imagenet(records: str) -> Any:
    tf = import_tensorflow()
    features = {"jpeg": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(record: Any) -> tuple[Any, Any]:
        example = tf.io.parse_single_example(record, features)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(example["jpeg"]),
            tf.zeros([1, 0, 4]),
            min_object_covered=0.0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1.0),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        return train_recipe(example["jpeg"], tf.concat([begin[:2], size[:2]], 0)), example["label"]

    dataset = tf.data.Dataset.list_files(f"{records}/*")
    dataset = dataset.interleave(tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.shuffle(1000).repeat().map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return dataset.batch(BATCH_SIZE, drop_remainder=True)


def in_process(records: str) -> Batches:
    yield from consume(imagenet(records))


def by_service(records: str) -> Batches:
    with through_service(partial(imagenet, records)) as dataset:
        yield from consume(dataset)


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@race_options
def main(data: Path | None, rounds: int, seconds: float) -> None:
    cap_memory()
    files = photos.pick(folder := photos.photo_folder(data), 10_000)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows = [{"jpeg": file.read_bytes(), "label": number} for number, file in enumerate(files)]
        records = str(write_records(scratch / "records", rows))
        unchanged, built_in = scratch / "unchanged.py", scratch / "built_in.yaml"
        unchanged.write_text(_FILE.format(project=str(Path(__file__).parents[1]), records=records))
        steps = [{"decode_image": "jpeg"}, {"random_resized_crop": SIDE}, "random_flip"]
        pipeline = {"source": {"type": "tfrecord", "path": records}, "steps": steps, "features": "jpeg"}
        built_in.write_text(yaml.dump({"pipelines": {"train": pipeline}}))
        flags = "--cache-dir", str(scratch / "cache"), "--no-jpeg-index"
        loaders = {
            "Feedline, unchanged": partial(feedline_batches, unchanged, BATCH_SIZE, *flags),
            "tf.data in the trainer": partial(in_process, records),
            "tf.data service": partial(by_service, records),
            "Feedline's built-in steps": partial(feedline_batches, built_in, BATCH_SIZE, *flags),
        }
        race(f"{photos.describe(folder)} in TFRecords, batch {BATCH_SIZE}", loaders, rounds, seconds)
    print("\nThe aim is 0.9× tf.data in the trainer, and 1× tf.data service.")


if __name__ == "__main__":
    main()
