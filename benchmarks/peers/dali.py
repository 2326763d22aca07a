"""NVIDIA DALI, with a thread for each core and the decoders that decode only the crop."""

import numpy as np
from nvidia.dali import Pipeline, fn, types

from benchmarks.recipe import BATCH_SIZE, SIDE, Crops
from benchmarks.timing import Batches


def batches(crops: Crops, cores: int) -> Batches:
    """On the CPU, with the fast DCT."""
    pipeline = Pipeline(BATCH_SIZE, num_threads=cores, device_id=None, seed=0, prefetch_queue_depth=2)
    with pipeline:
        jpegs, labels = fn.readers.file(files=crops.paths, labels=crops.labels.tolist(), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            jpegs,
            output_type=types.RGB,
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
            use_fast_idct=True,
        )
        width = fn.random.uniform(values=[-SIDE, SIDE])  # A negative width flips within the resize.
        pipeline.set_outputs(fn.resize(images, resize_x=width, resize_y=SIDE, antialias=False), labels)
    pipeline.build()
    while True:
        images, _ = pipeline.run()
        yield len(images)


def gpu_batches(crops: Crops, cores: int) -> Batches:
    """With its default share for the GPU's JPEG engines. The files are in memory and the pixels stay on the GPU, both
    of which favour it."""
    files = [np.fromfile(path, np.uint8) for path in crops.paths]
    inputs = [([files[i] for i in crops.order[rows]], crops.windows[rows]) for rows in crops.batches()]
    pipeline = Pipeline(BATCH_SIZE, num_threads=cores, device_id=0, prefetch_queue_depth=3)
    with pipeline:
        jpegs, windows = fn.external_source(inputs, num_outputs=2, cycle=True, no_copy=True)
        images = fn.decoders.image_slice(
            jpegs,
            start=windows[:2],
            shape=windows[2:],
            axis_names="HW",
            device="mixed",
            output_type=types.RGB,
            adjust_orientation=False,
        )
        pipeline.set_outputs(fn.resize(images, resize_x=fn.random.uniform(values=[-SIDE, SIDE]), resize_y=SIDE))
    while True:
        yield len(pipeline.run()[0])
