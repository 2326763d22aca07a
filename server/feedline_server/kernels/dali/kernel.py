"""Divides a slice between DALI's graph and a CPU kernel, and keeps one file's failure from its neighbours."""

import contextlib
import logging
import queue
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions

import numpy as np

from feedline_server.devices import cuda
from feedline_server.devices.device import Device
from feedline_server.errors import BadSampleError, DeviceError
from feedline_server.kernels.dali.graph import FILTERS, MOST_IMAGES
from feedline_server.kernels.dali.lane import SCRATCH_PER_PIXEL, Lane, first_pixels
from feedline_server.kernels.dali.plan import FIRST_PIXEL, Plan, plan_of
from feedline_server.kernels.dali.routing import Routing
from feedline_server.kernels.interface import (
    INTERPOLATION,
    INTERPOLATIONS,
    KEPT,
    MAX_PIXELS,
    EncodedImage,
    Kernel,
    Passes,
    Pixels,
)

__all__ = ["DaliKernel"]

_PIXEL_VERSION = 1
_LANES = 2  # On each GPU.
_MOST_THREADS = 16  # In a lane.
_CPU_MEMORY = 4 << 30
_HEADROOM = 256 << 20  # With less than this to spare, a failure may be for lack of memory.
_LIBRARIES = re.compile(r"nvidia-(dali|nvimgcodec|nvjpeg)(-cu\w+)?")
_OUT_OF_MEMORY = re.compile(r"out of memory|bad_alloc|Can't allocate|MemoryAllocation|OUT_OF_MEMORY", re.IGNORECASE)
_log = logging.getLogger("feedline")


class DaliKernel:
    """On the `device`'s GPUs, or else with DALI's operators for the CPU. `scaled` has no effect on the graph."""

    def __init__(self, cpu: Kernel, device: Device, threads: int, *, may_decline: bool = True) -> None:
        """Unless it `may_decline` them, files that the graph fails on are errors, and not left to the `cpu` kernel."""
        self._cpu, self._device, self._routing, self._may_decline = cpu, device, Routing(), may_decline
        self.name = f"dali on {device.model}" + ", hardware decoder allowed" * device.hardware_decoder
        self.name += ", decoding whole pictures" * (not device.windowed)
        self.pixel_version: int | str = f"{_PIXEL_VERSION}, {_libraries()}, {cpu.name} {cpu.pixel_version}"
        self.index_version = cpu.index_version

        gpus = (device.gpus or (None,)) * _LANES
        each = min(-(-threads // len(gpus)), _MOST_THREADS)
        self._buffer_bytes = (device.decoder_memory or _CPU_MEMORY) // _LANES // 2  # The other half is for scratch.
        self._lanes: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for gpu in gpus:
            self._lanes.put(Lane(device, gpu, each, self._buffer_bytes))

    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> list[EncodedImage | BadSampleError]:
        return self._cpu.read_headers(files, seek_indexes)

    def index(self, images: Sequence[EncodedImage]) -> list[bytes | None]:
        return self._cpu.index(images)

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels], *, scaled: bool = False
    ) -> dict[int, BadSampleError]:
        if [target.shape for target in out] != [(*kept[2:], 3) for kept in passes[:, -1, KEPT].tolist()]:
            raise ValueError("an output must have the size that its last pass keeps")
        has_filter = np.isin(passes[:, :, INTERPOLATION], [*map(INTERPOLATIONS.index, FILTERS)])
        rows = [row for row, image in enumerate(images) if has_filter[row].all() and self._routing.takes(image)]
        failures = self._check(images, rows)
        rows = [row for row in rows if row not in failures]
        done = {*failures}
        for run, plan in self._runs(images, passes, rows, failures):
            with self._lane() as lane:
                declined = self._render(lane, [images[row] for row in run], plan, [out[row] for row in run])
            done.update(row for index, row in enumerate(run) if index not in declined)

        if rest := [row for row in range(len(images)) if row not in done and row not in failures]:
            faults = self._cpu.render([images[i] for i in rest], passes[rest], [out[i] for i in rest], scaled=scaled)
            failures |= {rest[index]: fault for index, fault in faults.items()}
        return failures

    def _check(self, images: Sequence[EncodedImage], rows: list[int]) -> dict[int, BadSampleError]:
        """nvJPEG does not notice damage outside its window. The CPU kernel checks a whole file even to make one pixel,
        and with a seek index that takes only a checksum."""
        pixels = list(np.empty((len(rows), 1, 1, 3), np.uint8))
        faults = self._cpu.render([images[row] for row in rows], np.tile(FIRST_PIXEL, (len(rows), 1, 1)), pixels)
        return {rows[index]: fault for index, fault in faults.items()}

    def _runs(
        self, images: Sequence[EncodedImage], passes: Passes, rows: list[int], failures: dict[int, BadSampleError]
    ) -> Iterator[tuple[list[int], Plan]]:
        """As many of the rows at a time as a lane has memory for."""
        if not rows:
            return
        facts = np.array([(images[row].height, images[row].width, images[row].orientation) for row in rows])
        plan = plan_of(facts[:, :2], facts[:, 2], passes[rows], windowed=self._device.windowed)
        needs, too_large = plan.buffer_bytes().tolist(), plan.areas().max(axis=1) > MAX_PIXELS
        start = total = 0
        for index, need in enumerate(needs):
            if too_large[index] or index - start == MOST_IMAGES or total + need > self._buffer_bytes:
                if start < index:
                    yield rows[start:index], plan[start:index]
                start, total = index, 0
            total += need
            if too_large[index]:
                failures[rows[index]] = BadSampleError(
                    "too_large", "the steps need a picture of more than 200 megapixels"
                )
                start, total = index + 1, 0
            elif need > self._buffer_bytes:
                raise DeviceError(
                    f"the steps need {need >> 20:,} MiB for one image, and the decoder may use "
                    f"{self._buffer_bytes >> 20:,} MiB at a time. Make the sizes smaller, or raise --gpu-memory"
                )
        if start < len(rows):
            yield rows[start:], plan[start:]

    def _render(self, lane: Lane, images: list[EncodedImage], plan: Plan, out: list[Pixels]) -> set[int]:
        """Gives the images that the decoder cannot read. One of them fails a whole run, so halves are tried in turn."""
        if (failure := _failure_of(lane, images, plan, out)) is None:
            return set()
        if not self._may_decline:
            raise _broken(lane, failure)
        if half := len(images) // 2:
            first = self._render(lane, images[:half], plan[:half], out[:half])
            return first | {half + index for index in self._render(lane, images[half:], plan[half:], out[half:])}
        return {0} if self._is_declined(lane, images[0], plan, out, failure) else set()

    def _is_declined(self, lane: Lane, image: EncodedImage, plan: Plan, out: list[Pixels], failure: str) -> bool:
        """For an image that has failed alone. Raises where the device may be the cause, since the CPU kernel's pixels
        must not stand in for the graph's just because of the load."""
        pixels = image.height * image.width
        if lane.gpu is not None and "Failed to decode" in failure:  # Which is also all that nvJPEG says of memory.
            need = int(plan.buffer_bytes()[0]) + pixels * SCRATCH_PER_PIXEL
            if cuda.free_memory(lane.gpu) < need + _HEADROOM:
                raise _out_of_memory(lane, failure)
        try:
            lane.prepare(plan.resizes.shape[1], pixels)
        except Exception as error:
            raise _broken(lane, _summary(error)) from None
        if _failure_of(lane, [image], plan, out) is None:
            return False
        size = np.array([(image.width, image.height) if image.orientation >= 5 else (image.height, image.width)])
        if _failure_of(
            lane, [image], first_pixels(size, 1, windowed=self._device.windowed), [np.empty((1, 1, 3), "u1")]
        ):
            self._routing.decline(image)  # Then so would any window.
        _log.warning("DALI cannot read a JPEG of %d bytes, so the CPU kernel decodes it: %s", len(image.file), failure)
        return True

    @contextlib.contextmanager
    def _lane(self) -> Iterator[Lane]:
        """The one that has been idle longest, so that GPUs take turns."""
        lane = self._lanes.get()
        try:
            yield lane
        finally:
            self._lanes.put(lane)


def _libraries() -> str:
    found = {f"{each.name} {each.version}" for each in distributions() if _LIBRARIES.fullmatch(each.name or "")}
    return ", ".join(sorted(found))


def _failure_of(lane: Lane, images: list[EncodedImage], plan: Plan, out: list[Pixels]) -> str | None:
    try:
        lane.render([image.file for image in images], max(image.height * image.width for image in images), plan, out)
    except DeviceError:
        raise
    except Exception as error:  # DALI's are of many types.
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise _out_of_memory(lane, _summary(error)) from None
        return _summary(error)
    return None


def _summary(error: Exception) -> str:
    """DALI puts the cause between the Python that defined the operator and a C++ stack."""
    cause = str(error).rpartition("encountered:")[2].partition("Stacktrace")[0].partition("Current pipeline object")[0]
    return " ".join(cause.split())[:300] or type(error).__name__


def _out_of_memory(lane: Lane, cause: str) -> DeviceError:
    return DeviceError(
        f"{lane.gpu or 'the CPU'} has run out of memory for decoding ({cause}). Leave more of it free, or lower "
        "--gpu-memory so that fewer images are decoded at once"
    )


def _broken(lane: Lane, cause: str) -> DeviceError:
    return DeviceError(f"decoding has failed on {lane.gpu or 'the CPU'}, and no file is at fault: {cause}")
