"""Adds up what servers say. A trainer may read from several of them, and from several processes of each."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import zip_longest

from feedline._protocol.overview.model import Bad, History, Output, Overview, Pipeline, Server, Stall, Trainer
from feedline._protocol.overview.verdict import judge, judge_all
from feedline._protocol.schema import warming_from_message
from feedline._stream.stats import bottleneck_of, waits_in
from feedline.v1 import feedline_pb2 as pb

ACTIVE_SECONDS = 30.0
MOST_BAD_SAMPLES = 50
_SILENT_STEPS = 64  # A trainer asks for up to 32 steps at once, so a slow one is silent for long.
_LEAST_PACE_SECONDS = 1.0


def overview_of(answers: Mapping[str, pb.Status | str]) -> Overview:
    """`answers` has each address's status, or why there is none."""
    servers, known = [], set()
    parts: dict[str, dict[str, pb.PipelineStatus]] = {}
    for address, answer in answers.items():
        if isinstance(answer, str):
            servers.append(Server(address, answer))
        elif answer.id not in known:
            known.add(answer.id)
            servers.append(_server(address, answer))
            for part in answer.pipelines:
                parts.setdefault(part.name, {})[address] = part
    pipelines = []
    for by_address in parts.values():
        pipeline = _pipeline(by_address)
        verdict = judge(pipeline, [server for server in servers if server.address in by_address])
        pipelines.append(replace(pipeline, verdict=replace(verdict, pipeline=pipeline.name)))
    return Overview(judge_all([pipeline.verdict for pipeline in pipelines], servers), servers, pipelines)


def each_once(sightings: Iterable[pb.TrainerStatus]) -> list[pb.TrainerStatus]:
    """With its latest pace, and the least of its silences. Those that have called last come first."""
    trainers: dict[str, pb.TrainerStatus] = {}
    for seen in sorted(sightings, key=lambda seen: (not seen.HasField("pace"), seen.pace_age_seconds)):
        if (trainer := trainers.get(seen.id)) is None:
            trainers[seen.id] = trainer = pb.TrainerStatus()
            trainer.CopyFrom(seen)
        trainer.silent_seconds = min(trainer.silent_seconds, seen.silent_seconds)
    return sorted(trainers.values(), key=lambda trainer: trainer.silent_seconds)


def latest_bad(lists: Iterable[Iterable[pb.BadSample]]) -> list[pb.BadSample]:
    """Each list has its latest first."""
    in_turn = (bad for row in zip_longest(*lists) for bad in row if bad is not None)
    return list({bad.key: bad for bad in in_turn}.values())[:MOST_BAD_SAMPLES]


def trainer_of(seen: pb.TrainerStatus) -> Trainer:
    pace = seen.pace
    patience = max(ACTIVE_SECONDS, _SILENT_STEPS * pace.seconds / max(pace.batches, 1))
    who = seen.id, seen.tag, seen.rank, seen.world_size, seen.batch_size
    trainer = Trainer(*who, pace.epoch, pace.position, seen.silent_seconds <= patience, seen.silent_seconds)
    if pace.seconds < _LEAST_PACE_SECONDS:
        return trainer
    waits = waits_in(pace)
    return replace(
        trainer,
        seconds=pace.seconds,
        samples_per_second=pace.samples / pace.seconds,
        bytes_per_second=pace.bytes / pace.seconds,
        wait_fraction=min(sum(waits.values()) / pace.seconds, 1.0),
        wait_by_cause={cause: seconds / pace.seconds for cause, seconds in waits.items()},
        bottleneck=bottleneck_of(waits, pace.seconds),
    )


def active_waits(sightings: Iterable[pb.TrainerStatus]) -> list[float]:
    """The wait fractions of the active trainers that have reported one."""
    trainers = map(trainer_of, sightings)
    return [each.wait_fraction for each in trainers if each.is_active and each.wait_fraction is not None]


def _server(address: str, status: pb.Status) -> Server:
    return Server(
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


def _pipeline(by_address: Mapping[str, pb.PipelineStatus]) -> Pipeline:
    """Streams go to the servers that are warm, so the one that is furthest speaks for all."""
    parts = list(by_address.values())
    first = min(parts, key=lambda part: (part.HasField("warming"), bool(part.warming.error), -part.warming.done))
    trainers = map(trainer_of, each_once(seen for part in parts for seen in part.trainers))
    stalls = [
        Stall(part.stall.seconds, part.stall.stage, part.stall.key, address)
        for address, part in by_address.items()
        if part.HasField("stall")
    ]
    return Pipeline(
        name=first.name,
        summary=first.summary,
        notes=list(first.notes),
        num_samples=first.num_samples if first.HasField("num_samples") else None,
        live=first.live,
        outputs=[Output(output.name, output.type, output.is_label) for output in first.outputs],
        more_outputs=first.more_outputs,
        warming=warming_from_message(first.warming) if first.HasField("warming") else None,
        samples_per_second=sum(part.samples_per_second for part in parts),
        bytes_per_second=sum(part.bytes_per_second for part in parts),
        busy_threads=sum(part.busy_threads for part in parts),
        peak_busy_threads=sum(max(part.peak_busy_threads, part.busy_threads) for part in parts),
        history=_history(parts),
        trainers=sorted(trainers, key=_place),
        bad_samples_met=sum(part.bad_samples_met for part in parts),
        bad_samples=[Bad(b.id, b.key, b.reason, b.cause) for b in latest_bad(part.bad_samples for part in parts)],
        stall=max(stalls, key=lambda stall: stall.seconds, default=None),
    )


def _place(trainer: Trainer) -> tuple[bool, float, str, int, str]:
    """Waits count in coarse steps, or the rows of a table would never keep still."""
    return not trainer.is_active, -round(trainer.wait_fraction or 0, 1), trainer.tag, trainer.rank, trainer.id


def _history(parts: Iterable[pb.PipelineStatus]) -> History:
    """Lined up at the present, since the servers' clocks may differ."""
    backwards = zip_longest(*(reversed(part.history) for part in parts), fillvalue=pb.PipelineStatus.Moment())
    seconds = list(backwards)[::-1]
    return History(
        samples_per_second=[round(sum(each.samples_per_second for each in second), 2) for second in seconds],
        bytes_per_second=[round(sum(each.bytes_per_second for each in second)) for second in seconds],
        pending=[sum(each.pending for each in second) for second in seconds],
        ready=[sum(each.ready for each in second) for second in seconds],
        wait_fraction=[
            max((round(each.wait_fraction, 3) for each in second if each.HasField("wait_fraction")), default=None)
            for second in seconds
        ],
    )
