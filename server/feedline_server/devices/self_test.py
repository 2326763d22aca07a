"""Compares the DALI kernel with the CPU kernel before anything is served.

It runs in a process of its own, since a driver or a decoder that does not suit the GPU may crash or hang.
"""

import io
import logging
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from feedline import FeedlineError
from feedline_server.devices.device import Device
from feedline_server.errors import DeviceError
from feedline_server.kernels import INTERPOLATIONS, EncodedImage, Kernel, Passes, load_kernel, read_header

MOST_MEAN_DIFFERENCE = 1.5
_SECONDS = 180  # CUDA may have to compile code for a GPU that is newer than the libraries.
_SIDE = 224
_log = logging.getLogger("feedline")


def tested(device: Device) -> Device:
    """nvImageCodec 0.9 is reported to fail or crash on windows on some GPUs, so whole pictures are tried next."""
    try:
        _run_apart(device)
    except DeviceError as error:
        try:
            _run_apart(device := replace(device, windowed=False))
        except DeviceError:
            raise DeviceError(f"{error}. With --device cpu the server does without the GPU") from None
        _log.warning("Whole pictures are decoded, which is slower. With windows, %s.", error)
    return device


def _run_apart(device: Device) -> None:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        ended = subprocess.run(command, input=pickle.dumps(device), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise _failed(device, f"it did not finish in {_SECONDS} s") from None
    if ended.returncode:
        said = " ".join((ended.stdout or ended.stderr).decode(errors="replace").strip().splitlines()[-3:])[-1000:]
        crash = f"it crashed with {signal.Signals(-ended.returncode).name}. " if ended.returncode < 0 else ""
        raise _failed(device, (crash + said).strip() or f"it ended with status {ended.returncode}")


def compare(kernel: Kernel, cpu: Kernel) -> None:
    images, passes = zip(*_cases(), strict=True)
    together, expected = (_render(each, list(images), np.array(passes)) for each in (kernel, cpu))
    for index, image in enumerate(images):
        case = f"a window of a JPEG of {image.height} × {image.width} with orientation {image.orientation}"
        if (difference := np.abs(together[index] - expected[index]).mean()) > MOST_MEAN_DIFFERENCE:
            raise DeviceError(f"{case} differs from the CPU kernel's by a mean of {difference:.1f} levels")
        if (_render(kernel, [image], np.array([passes[index]]))[0] != together[index]).any():
            raise DeviceError(f"{case} comes out differently alone than among others")


def _render(kernel: Kernel, images: list[EncodedImage], passes: Passes) -> Any:
    out = np.zeros((len(images), _SIDE, _SIDE, 3), np.uint8)
    for fault in kernel.render(images, passes, list(out)).values():
        raise DeviceError(f"a sound JPEG was taken for a bad one: {fault.cause}")
    return out.astype(np.int16)


def _cases() -> Iterator[tuple[EncodedImage, Passes]]:
    """Each subsampling, orientation and filter, and sizes on both sides of where nvJPEG moves its Huffman decoding."""
    random = np.random.default_rng(0)
    for index, (height, width) in enumerate([(375, 500), (333, 251), (97, 131), (1201, 1603)] * 4):
        # Detail in brightness, which a wrong window would show, and smooth colours, which decoders upsample alike.
        detail = Image.fromarray(random.integers(30, 226, (height // 5, width // 5), np.uint8))
        colours = [Image.fromarray(random.integers(108, 148, (3, 3), np.uint8)) for _ in range(2)]
        planes = [plane.resize((width, height), Image.Resampling.BICUBIC) for plane in (detail, *colours)]
        (exif := Image.Exif())[0x0112] = index % 8 + 1
        picture = planes[0] if index % 5 == 4 else Image.merge("YCbCr", planes)
        picture.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=index % 3 * (index % 5 != 4), exif=exif)
        image = read_header(file.getvalue())
        whole = np.array([image.height, image.width])
        size = whole if index == 3 else random.integers(whole // 3, whole)
        corner = random.integers(0, whole - size + 1) - 9 * (index == 5)
        flips = index % 2, index // 2 % 2
        interpolation = INTERPOLATIONS.index("bicubic" if index % 3 == 2 else "bilinear")
        yield image, np.array([[*corner, *size, 256, 240, 16, 8, _SIDE, _SIDE, *flips, interpolation]], np.int32)


def _failed(device: Device, reason: str) -> DeviceError:
    where = " and ".join(map(str, device.gpus)) or "the CPU"
    return DeviceError(f"the self-test on {where} failed: {reason.rstrip('.')}")


def _main() -> None:
    from feedline_server.kernels.dali.kernel import DaliKernel

    device: Device = pickle.load(sys.stdin.buffer)
    cpu = load_kernel()
    try:
        for index in range(len(device.gpus) or 1):
            alone = replace(device, gpus=device.gpus[index : index + 1])
            compare(DaliKernel(cpu, alone, threads=4, may_decline=False), cpu)
    except FeedlineError as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    _main()
