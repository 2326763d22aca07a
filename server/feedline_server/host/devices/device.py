"""Describes the CPU or the GPUs that a server computes on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    number: int
    """The number that CUDA gives the GPU, which counts only those in CUDA_VISIBLE_DEVICES."""
    model: str
    uuid: str
    memory: int
    architecture: int
    """The compute capability, such as 90 for `sm_90`."""

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.model})"


@dataclass(frozen=True)
class Device:
    """A choice of GPUs that has been checked against the machine. A device without GPUs is the CPU."""

    gpus: tuple[Gpu, ...] = ()
    memory: int = 0
    """The bytes that the whole server may use on each GPU."""
    decoder_memory: int = 0
    """The part of `memory` that this process's decoder may use."""
    tensorflow_memory: int = 0

    @property
    def kind(self) -> str:
        return "gpu" if self.gpus else "cpu"

    @property
    def model(self) -> str:
        return " and ".join(sorted({gpu.model for gpu in self.gpus})) or "CPU"


CPU = Device()
