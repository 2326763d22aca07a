"""Sets the CUDA kernel up on a device, within its memory, and compares its pixels with the CPU's."""

import io
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from feedline_server.core.errors import DeviceError
from feedline_server.host.devices.device import Device
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.cuda.kernel import DEVICE_BYTES, STAGING_BYTES, CudaKernel, LoopStream
from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import INTERPOLATIONS, EncodedImage, Passes, reductions
from feedline_server.kernels.native import NativeKernel

_LEAST_STREAMS, _MOST_STREAMS = 2, 16  # These limits hold for each GPU.
_CASES, _SIDE = 24, 128


def open_cuda_kernel(device: Device, threads: int, budget: MemoryBudget | None = None) -> CudaKernel:
    """Opens a stream for each thread if memory allows, since a thread holds a stream while it plans a slice."""
    if not device.gpus:
        return CudaKernel([LoopStream() for _ in range(min(threads, _LEAST_STREAMS))], budget=budget)
    from feedline_server.kernels.cuda.pinned import PinnedPool
    from feedline_server.kernels.cuda.stream import GpuStream

    wanted = min(max(-(-threads // len(device.gpus)), _LEAST_STREAMS), _MOST_STREAMS)
    count = min(wanted, device.decoder_memory // DEVICE_BYTES)
    empty = PinnedPool(device.gpus[0]).empty
    streams = []
    for gpu in device.gpus:
        try:
            streams.append([GpuStream(gpu, STAGING_BYTES, DEVICE_BYTES) for _ in range(count)])
            demand_equal_bytes(CudaKernel(streams[-1], empty))
        except DeviceError as error:
            raise DeviceError(f"{gpu} cannot be used: {error}. With --device cpu the server does without it") from None
    return CudaKernel([stream for one_of_each in zip(*streams, strict=True) for stream in one_of_each], empty, budget)


def demand_equal_bytes(kernel: CudaKernel) -> None:
    cpu = NativeKernel()
    images, listed = (list(each) for each in zip(*_cases(cpu), strict=True))
    passes, shape = np.array(listed), (_CASES, _SIDE, _SIDE, 3)
    expected, found = np.empty(shape, np.uint8), kernel.empty(shape)
    for scaled in (False, True):
        cpu.render(images, passes, list(expected), scaled=scaled)
        np.invert(expected, out=found)  # Every byte starts out wrong, so none is right by being left alone.
        left = kernel.render_on_gpu(
            images, reductions(passes).tolist() if scaled else [1] * _CASES, passes, list(found)
        )
        for index, image in enumerate(images):
            case = f"a JPEG of {image.height} × {image.width} with orientation {image.orientation}"
            if index in left:
                raise DeviceError(f"in the self-test it does not decode {case}")
            if wrong := np.count_nonzero(found[index] != expected[index]):
                raise DeviceError(f"in the self-test {wrong:,} of its bytes for {case} differ from the CPU's")


def _cases(cpu: NativeKernel) -> Iterator[tuple[EncodedImage, Passes]]:
    """Yields JPEGs of each subsampling, orientation, filter and scale, with and without restarts and a seek index."""
    random = np.random.default_rng(0)
    for index in range(_CASES):
        height, width = random.integers(150, 400, 2).tolist()
        picture = Image.fromarray(random.integers(0, 256, (height // 3, width // 3, 3), np.uint8))
        picture = picture.resize((width, height)).convert("L" if index % 7 == 6 else "RGB")
        (exif := Image.Exif())[0x0112] = index % 8 + 1
        options = {"subsampling": index % 3, "restart_marker_blocks": 5 * (index % 5 == 0)}
        picture.save(file := io.BytesIO(), "JPEG", quality=90, exif=exif, **options)
        image = read_header(file.getvalue())
        if index % 2:
            image = replace(image, seek_index=cpu.index([image])[0])

        whole = np.array([image.height, image.width])
        size = random.integers(whole // 2, whole)
        corner = random.integers(-9, whole - size + 9)
        resized = size * 3 // (2, 7, 13, 25)[index // 6]
        flips, interpolation = random.integers(0, 2, 2), index // 2 % len(INTERPOLATIONS)
        yield image, np.array([[*corner, *size, *resized, -3, 2, _SIDE, _SIDE, *flips, interpolation]], np.int32)
