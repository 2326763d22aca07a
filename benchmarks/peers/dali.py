"""NVIDIA DALI on the CPU, with a thread for each core, the decoder that decodes only the crop, and the fast DCT."""

from nvidia.dali import Pipeline, fn, types

from benchmarks.recipe import BATCH_SIZE, SIDE, Crops
from benchmarks.timing import Batches


def batches(crops: Crops, cores: int) -> Batches:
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
