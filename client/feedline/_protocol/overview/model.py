"""The overview as plain data. Its names are those of `/status.json` and `feedline top --json`."""

from dataclasses import dataclass, field
from typing import Literal

from feedline._protocol.schema import Warming
from feedline._stream.stats import Bottleneck, Cause

State = Literal["down", "stalled", "starved", "failed", "warming", "fed", "measuring", "idle"]
"""The most pressing comes first."""


@dataclass(frozen=True)
class Verdict:
    state: State
    headline: str
    advice: str = ""
    pipeline: str | None = None
    bottleneck: Bottleneck | None = None
    """As in `Stream.stats`. None until a trainer has said how it fares."""
    wait_fraction: float | None = None
    """Of the trainers that the headline speaks of."""
    cores_to_add: int | None = None
    gbit_per_second_needed: float | None = None


@dataclass(frozen=True)
class Trainer:
    """Its rates and waits are from the last `seconds` that it has reported on, and None if those are too few."""

    id: str
    tag: str
    rank: int
    world_size: int
    batch_size: int
    epoch: int
    position: int
    is_active: bool
    silent_seconds: float
    seconds: float = 0.0
    samples_per_second: float | None = None
    bytes_per_second: float | None = None
    wait_fraction: float | None = None
    wait_by_cause: dict[Cause, float] = field(default_factory=dict)
    """As shares of its time."""
    bottleneck: Bottleneck | None = None


@dataclass(frozen=True)
class Output:
    name: str
    type: str
    is_label: bool


@dataclass(frozen=True)
class Bad:
    id: int
    key: str
    reason: str
    cause: str


@dataclass(frozen=True)
class Stall:
    seconds: float
    stage: str
    key: str
    server: str


@dataclass(frozen=True)
class History:
    """A value for each second, the latest last."""

    samples_per_second: list[float]
    bytes_per_second: list[float]
    pending: list[int]
    ready: list[int]
    wait_fraction: list[float | None]


@dataclass(frozen=True)
class Pipeline:
    name: str
    summary: str
    notes: list[str]
    num_samples: int | None
    live: bool
    outputs: list[Output]
    more_outputs: int
    warming: Warming | None
    samples_per_second: float
    bytes_per_second: float
    busy_threads: float
    peak_busy_threads: float
    history: History
    trainers: list[Trainer]
    """Those that wait most come first."""
    bad_samples_met: int
    bad_samples: list[Bad]
    stall: Stall | None
    verdict: Verdict = Verdict("idle", "")


@dataclass(frozen=True)
class Server:
    address: str
    error: str | None = None
    """Why it counts as down."""
    uptime_seconds: float = 0.0
    device: str = ""
    processes: int = 0
    processes_serving: int = 0
    threads: int = 0
    busy_threads: float = 0.0
    samples_per_second: float = 0.0
    bytes_per_second: float = 0.0


@dataclass(frozen=True)
class Overview:
    verdict: Verdict
    servers: list[Server]
    pipelines: list[Pipeline]
