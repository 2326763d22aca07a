"""The DALI graph. The device is the only difference between its two forms."""

from functools import partial

from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode

from feedline_server.devices.device import Device

MOST_IMAGES = 64
FILTERS = {"bilinear": int(types.INTERP_LINEAR), "bicubic": int(types.INTERP_CUBIC)}
"""Not nearest, which must take the very pixels that a mask does. DALI finds them in floating point."""


def define(passes: int, threads: int, device: Device, number: int | None) -> Pipeline:
    """It takes `files`, the `cuts` and `resizes` of a `Plan`, and one of the `FILTERS` for each pass. Without its GPU's
    `number` it needs no driver yet."""
    # With a depth of 1, `run` gives the result of the inputs that it is given. Overlap comes from several graphs.
    pipeline = Pipeline(MOST_IMAGES, threads, number, prefetch_queue_depth=1, exec_dynamic=True)
    with pipeline:
        files = fn.external_source(name="files", dtype=types.UINT8, ndim=1, no_copy=True)
        cuts = fn.external_source(name="cuts", dtype=types.INT32, ndim=3)
        resizes = fn.external_source(name="resizes", dtype=types.FLOAT, ndim=3)
        filters = fn.external_source(name="filters", dtype=types.INT32, ndim=1)
        decode = fn.decoders.image
        if device.windowed:
            decode = partial(fn.decoders.image_slice, start=cuts[0, 0], shape=cuts[0, 1], axis_names="HW")
        images = decode(
            files,
            device="mixed" if device.gpus else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
            use_fast_idct=False,
            # The rest is for the GPU alone.
            hw_decoder_load=float(device.hardware_decoder),  # A share between would split a batch between two decoders.
            jpeg_fancy_upsampling=False,  # With it, nvJPEG before 13.2 declines to decode a window.
            affine=False,  # Or the threads of all graphs would be pinned to the same few cores.
        )
        for index in range(passes):
            images = fn.resize(
                _cut(images, cuts, index + 1),
                size=resizes[index, 0],
                roi_start=resizes[index, 1],
                roi_end=resizes[index, 2],
                interp_type=fn.cast(filters[index], dtype=types.DALIDataType.INTERP_TYPE),
                antialias=True,
            )
        pipeline.set_outputs(_cut(images, cuts, passes + 1))
    return pipeline


def _cut(images: DataNode, cuts: DataNode, index: int) -> DataNode:
    start, shape = cuts[index, 0], cuts[index, 1]
    return fn.slice(images, start=start, shape=shape, axis_names="HW", out_of_bounds_policy="pad", fill_values=0)
