"""The figures that the status page and `feedline top` show, combined from the statuses of one or more servers.

The names of the fields are those of `/status.json` and `feedline top --json`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal

from feedline._protocol import summaries
from feedline._protocol.schema import Warming, warming_from_message
from feedline._protocol.summaries import Bottleneck, Cause
from feedline.v1 import feedline_pb2 as pb

Health = Literal["down", "stalled", "starved", "failed", "warming", "fed", "measuring", "idle"]
"""The states of a verdict, from the most pressing to the least."""


@dataclass(frozen=True)
class Verdict:
    """Says whether trainers wait for data, and what to change. The figures are for the trainers in the headline."""

    state: Health
    headline: str
    advice: str = ""
    pipeline: str | None = None
    bottleneck: Bottleneck | None = None
    wait_fraction: float | None = None
    cores_to_add: int | None = None
    gbit_per_second_needed: float | None = None


@dataclass(frozen=True)
class TrainerOverview:
    """One trainer. Its rates and waits cover the last `seconds`, and are None until it has reported on enough time."""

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
    wait_by_cause: dict[Cause, float] = field(default_factory=dict)  # As shares of the trainer's time.
    bottleneck: Bottleneck | None = None


@dataclass(frozen=True)
class StalledBatch:
    seconds: float
    stage: str
    key: str
    server: str


@dataclass(frozen=True)
class PipelineHistory:
    """Each list has one value for each second, and ends at the present."""

    samples_per_second: list[float]
    bytes_per_second: list[float]
    tokens_per_second: list[float]
    pending: list[int]
    ready: list[int]
    wait_fraction: list[float | None]


@dataclass(frozen=True)
class SourceOverview:
    """One source of a mix, over the last ten seconds."""

    name: str
    samples_per_second: float
    tokens_per_second: float
    share: float | None  # Of the tokens, or else of the samples. It is None while nothing is sent.


@dataclass(frozen=True)
class PipelineOverview:
    name: str
    summary: str
    notes: list[str]
    num_samples: int | None
    live: bool
    outputs: list[dict[str, object]]
    more_outputs: int
    warming: Warming | None
    samples_per_second: float
    bytes_per_second: float
    tokens_per_second: float | None  # None if the pipeline serves no tokens.
    sources: list[SourceOverview]
    busy_threads: float
    peak_busy_threads: float
    history: PipelineHistory
    trainers: list[TrainerOverview]  # The trainers that wait most come first.
    bad_samples_met: int
    bad_samples: list[dict[str, object]]
    stall: StalledBatch | None
    verdict: Verdict = Verdict("idle", "")


@dataclass(frozen=True)
class ServerOverview:
    address: str
    error: str | None = None  # Why the server counts as down.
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
    servers: list[ServerOverview]
    pipelines: list[PipelineOverview]


def server_overview(address: str, status: pb.Status) -> ServerOverview:
    return ServerOverview(
        address,
        uptime_seconds=status.uptime_seconds,
        device=status.device,
        processes=status.processes,
        processes_serving=status.processes_serving,
        threads=status.threads,
        busy_threads=status.busy_threads,
        samples_per_second=sum(part.samples_per_second for part in status.pipelines),
        bytes_per_second=sum(part.bytes_per_second for part in status.pipelines),
    )


def pipeline_overview(by_address: Mapping[str, pb.PipelineStatus]) -> PipelineOverview:
    """Combine what several servers say about one pipeline. The verdict is left for the caller to fill in."""
    parts = list(by_address.values())
    # Streams go to the servers that are warm, so the server whose cache is fullest describes the pipeline.
    first = min(parts, key=lambda part: (part.HasField("warming"), bool(part.warming.error), -part.warming.done))
    trainers = summaries.distinct_trainers(seen for part in parts for seen in part.trainers)
    bad_samples = summaries.latest_bad_samples(part.bad_samples for part in parts)
    stalls = [
        StalledBatch(part.stall.seconds, part.stall.stage, part.stall.key, address)
        for address, part in by_address.items()
        if part.HasField("stall")
    ]
    has_tokens = first.HasField("tokens_per_second")
    return PipelineOverview(
        name=first.name,
        summary=first.summary,
        notes=list(first.notes),
        num_samples=first.num_samples if first.HasField("num_samples") else None,
        live=first.live,
        outputs=[{"name": each.name, "type": each.type, "is_label": each.is_label} for each in first.outputs],
        more_outputs=first.more_outputs,
        warming=warming_from_message(first.warming) if first.HasField("warming") else None,
        samples_per_second=sum(part.samples_per_second for part in parts),
        bytes_per_second=sum(part.bytes_per_second for part in parts),
        tokens_per_second=sum(part.tokens_per_second for part in parts) if has_tokens else None,
        sources=_combined_sources(first, parts),
        busy_threads=sum(part.busy_threads for part in parts),
        peak_busy_threads=sum(max(part.peak_busy_threads, part.busy_threads) for part in parts),
        history=_combined_history(parts),
        trainers=sorted(map(_trainer_overview, trainers), key=_row_order),
        bad_samples_met=sum(part.bad_samples_met for part in parts),
        bad_samples=[{"id": bad.id, "key": bad.key, "reason": bad.reason, "cause": bad.cause} for bad in bad_samples],
        stall=max(stalls, key=lambda stall: stall.seconds, default=None),
    )


def _combined_sources(first: pb.PipelineStatus, parts: Iterable[pb.PipelineStatus]) -> list[SourceOverview]:
    columns = list(zip(*(part.sources for part in parts if len(part.sources) == len(first.sources)), strict=True))
    samples = [sum(each.samples_per_second for each in column) for column in columns]
    tokens = [sum(each.tokens_per_second for each in column) for column in columns]
    total = sum(amounts := tokens if any(tokens) else samples)
    return [
        SourceOverview(source.name, samples[number], tokens[number], amounts[number] / total if total else None)
        for number, source in enumerate(first.sources)
    ]


def _trainer_overview(seen: pb.TrainerStatus) -> TrainerOverview:
    pace, identity = seen.pace, (seen.id, seen.tag, seen.rank, seen.world_size, seen.batch_size)
    trainer = TrainerOverview(*identity, pace.epoch, pace.position, summaries.is_active(seen), seen.silent_seconds)
    if (wait_fraction := summaries.wait_fraction(pace)) is None:
        return trainer
    waits = summaries.waits_in(pace)
    return replace(
        trainer,
        seconds=pace.seconds,
        samples_per_second=pace.samples / pace.seconds,
        bytes_per_second=pace.bytes / pace.seconds,
        wait_fraction=wait_fraction,
        wait_by_cause={cause: seconds / pace.seconds for cause, seconds in waits.items()},
        bottleneck=summaries.bottleneck_of(waits, pace.seconds),
    )


def _row_order(trainer: TrainerOverview) -> tuple[bool, float, str, int, str]:
    """Sorts by the wait rounded to tenths, so that the rows of a table do not swap places every second."""
    return not trainer.is_active, -round(trainer.wait_fraction or 0, 1), trainer.tag, trainer.rank, trainer.id


def _combined_history(parts: Iterable[pb.PipelineStatus]) -> PipelineHistory:
    """Lines the servers' histories up at their last entries, since their clocks may differ."""
    backwards = zip_longest(*(reversed(part.history) for part in parts), fillvalue=pb.PipelineStatus.Moment())
    seconds = list(backwards)[::-1]
    return PipelineHistory(
        samples_per_second=[round(sum(each.samples_per_second for each in second), 2) for second in seconds],
        bytes_per_second=[round(sum(each.bytes_per_second for each in second)) for second in seconds],
        tokens_per_second=[round(sum(each.tokens_per_second for each in second)) for second in seconds],
        pending=[sum(each.pending for each in second) for second in seconds],
        ready=[sum(each.ready for each in second) for second in seconds],
        wait_fraction=[
            max((round(each.wait_fraction, 3) for each in second if each.HasField("wait_fraction")), default=None)
            for second in seconds
        ],
    )
