"""A choice of device that has been checked against the machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    number: int
    """CUDA's, which counts only those in CUDA_VISIBLE_DEVICES."""
    model: str
    uuid: str
    memory: int

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.model})"


@dataclass(frozen=True)
class Device:
    gpus: tuple[Gpu, ...] = ()
    """All of one model. There are none for the CPU."""
    memory: int = 0
    """What the whole server may use of each."""
    decoder_memory: int = 0
    """Of that, for this process."""
    tensorflow_memory: int = 0
    hardware_decoder: bool = False
    windowed: bool = True
    """Whether only a crop's window is decoded. The self-test turns that off where it fails."""

    @property
    def kind(self) -> str:
        return "gpu" if self.gpus else "cpu"

    @property
    def model(self) -> str:
        """Part of the fingerprint of whatever is computed here, since models round differently."""
        return self.gpus[0].model if self.gpus else "CPU"


CPU = Device()
