"""Sets the CUDA kernel up on a device, within its memory."""

from feedline_server.core.errors import DeviceError
from feedline_server.host.devices.device import Device
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.cuda.kernel import DEVICE_BYTES, STAGING_BYTES, CudaKernel, LoopStream
from feedline_server.kernels.cuda.self_test import demand_equal_bytes

_LEAST_STREAMS, _MOST_STREAMS = 2, 16  # These limits hold for each GPU.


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
