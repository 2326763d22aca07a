"""A choice of device that has been checked against the machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    number: int
    """CUDA's, which counts only those in CUDA_VISIBLE_DEVICES."""
    model: str
    uuid: str
    memory: int
    architecture: int
    """Its compute capability, as in `sm_90`."""

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.model})"


@dataclass(frozen=True)
class Device:
    gpus: tuple[Gpu, ...] = ()
    """There are none for the CPU."""
    memory: int = 0
    """What the whole server may use of each."""
    decoder_memory: int = 0
    """Of that, for this process."""
    tensorflow_memory: int = 0

    @property
    def kind(self) -> str:
        return "gpu" if self.gpus else "cpu"

    @property
    def model(self) -> str:
        return " and ".join(sorted({gpu.model for gpu in self.gpus})) or "CPU"


CPU = Device()
