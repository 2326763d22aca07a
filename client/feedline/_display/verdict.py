"""Answers an operator's one question: are the trainers waiting for data, and what is to be changed?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import get_args

from feedline._display.overview import (
    Health,
    Overview,
    PipelineOverview,
    ServerOverview,
    StalledBatch,
    TrainerOverview,
    Verdict,
    pipeline_overview,
    server_overview,
)
from feedline._display.terminal import counted, describe_warming, number_text
from feedline._protocol.summaries import Cause, bottleneck_of
from feedline.v1 import feedline_pb2 as pb

STALLED_SECONDS = 15.0
_MOST_SPEEDUP = 10.0  # A trainer that nearly always waits has not shown how fast it could go.
_STALL_ADVICE = {
    "read": "Check the storage: a read does not return.",
    "decode": "A step does not return. Check any code of your own in the pipeline.",
    "dataset": "The live dataset gives no element. It may only be filling a shuffle buffer.",
}


def overview_of(answers: Mapping[str, pb.Status | str]) -> Overview:
    """Combine and judge the servers' statuses. `answers` maps each address to its status, or to why it gave none."""
    servers, known_ids = [], set()
    parts: dict[str, dict[str, pb.PipelineStatus]] = {}
    for address, answer in answers.items():
        if isinstance(answer, str):
            servers.append(ServerOverview(address, answer))
        elif answer.id not in known_ids:
            known_ids.add(answer.id)
            servers.append(server_overview(address, answer))
            for part in answer.pipelines:
                parts.setdefault(part.name, {})[address] = part
    pipelines = []
    for by_address in parts.values():
        pipeline = pipeline_overview(by_address)
        verdict = _judge_pipeline(pipeline, [server for server in servers if server.address in by_address])
        pipelines.append(replace(pipeline, verdict=replace(verdict, pipeline=pipeline.name)))
    return Overview(_judge_all([pipeline.verdict for pipeline in pipelines], servers), servers, pipelines)


def _judge_pipeline(pipeline: PipelineOverview, servers: Sequence[ServerOverview]) -> Verdict:
    """The verdict on one pipeline, given the servers that serve it."""
    if (warming := pipeline.warming) is not None and warming.error:
        return Verdict("failed", "The pipeline cannot be served.", f"{warming.error.rstrip('.')}. Mend it, and reload.")
    if warming is not None and warming.obstacle:
        advice = f"{warming.obstacle.rstrip('.')}. The server goes on trying."
        return Verdict("stalled", "The filling of the cache stands still.", advice)
    if pipeline.stall is not None and pipeline.stall.seconds >= STALLED_SECONDS:
        return _stalled(pipeline.stall, len(servers))
    if warming is not None:
        advice = "Most streams wait until it is full. Next time, run feedline warm first."
        return Verdict("warming", "The cache is being filled.", f"{describe_warming(warming)}. {advice}")
    if not (active := [trainer for trainer in pipeline.trainers if trainer.is_active]):
        return Verdict("idle", "No trainer is reading.")
    if not (known := [trainer for trainer in active if trainer.bottleneck is not None]):
        reading = f"{counted(len(active), 'trainer is', 'trainers are')} reading."
        return Verdict("measuring", reading, "None has said yet how long it waits.")
    # Only starved trainers are averaged: one rank that waits holds up the others, which then report no wait.
    if not (starved := [trainer for trainer in known if trainer.bottleneck != "nothing"]):
        wait = fmean(trainer.wait_fraction or 0 for trainer in known)
        advice = "The input keeps up: the trainers themselves are the limit."
        return Verdict("fed", f"Trainers wait {wait:.0%} of the time.", advice, None, "nothing", wait)
    return _starved(pipeline, starved, known, servers)


def _judge_all(verdicts: Sequence[Verdict], servers: Sequence[ServerOverview]) -> Verdict:
    """The most pressing of the pipelines' verdicts, with notes on servers and processes that are down."""
    down = [server for server in servers if server.error is not None]
    if not verdicts:
        return Verdict("down", "No server answers.", "Check that feedline serve is running there.")
    first = min(verdicts, key=lambda verdict: (get_args(Health).index(verdict.state), -(verdict.wait_fraction or 0)))
    if first.state == "idle":
        first = replace(first, pipeline=None)
    elif len(verdicts) > 1:
        first = replace(first, headline=f"{first.pipeline}: {first.headline}")
    notes = [first.advice]
    starved = [verdict for verdict in verdicts if verdict.state == "starved"]
    if first.state == "starved" and len(starved) > 1:
        notes.append(f"{counted(len(starved) - 1, 'other pipeline is', 'other pipelines are')} starved too.")
        cores = sum(verdict.cores_to_add or 0 for verdict in starved)
        if first.cores_to_add and cores > first.cores_to_add:
            notes.append(f"That makes {cores} cores in all.")
            first = replace(first, cores_to_add=cores)
    if down:
        notes.append(f"{len(down)} of {len(servers)} servers {'is' if len(down) == 1 else 'are'} down.")
    if missing := sum(server.processes - server.processes_serving for server in servers):
        notes.append(f"{counted(missing, 'process is', 'processes are')} not serving; see the log.")
    return replace(first, advice=" ".join(filter(None, notes)))


def _stalled(stall: StalledBatch, servers: int) -> Verdict:
    where = (f" at {stall.key!r}" if stall.key else "") + (f" on {stall.server}" if servers > 1 else "")
    return Verdict(
        "stalled", f"A batch has stood still for {stall.seconds:.0f} s{where}.", _STALL_ADVICE.get(stall.stage, "")
    )


def _starved(
    pipeline: PipelineOverview,
    starved: list[TrainerOverview],
    known: list[TrainerOverview],
    servers: Sequence[ServerOverview],
) -> Verdict:
    waits: dict[Cause, float] = {
        cause: fmean(trainer.wait_by_cause[cause] for trainer in starved) for cause in get_args(Cause)
    }
    wait, cause = fmean(trainer.wait_fraction or 0 for trainer in starved), bottleneck_of(waits, 1.0)
    who = "Trainers" if len(starved) == len(known) else f"{len(starved)} of {len(known)} trainers"
    headline = f"{who} wait{'s' * (len(starved) == 1 < len(known))} {wait:.0%} of the time."
    verdict = Verdict("starved", headline, bottleneck=cause, wait_fraction=wait)
    about = "more than" if any(_speedup(trainer) == _MOST_SPEEDUP for trainer in starved) else "about"

    if cause == "network":
        got = sum(trainer.bytes_per_second or 0 for trainer in starved) * 8e-9
        needed = sum((trainer.bytes_per_second or 0) * _speedup(trainer) for trainer in starved) * 8e-9
        advice = f"The network is the limit: they need {about} {number_text(needed)} Gbit/s and get {number_text(got)}."
        return replace(verdict, advice=advice, gbit_per_second_needed=needed)

    got = sum(trainer.samples_per_second or 0 for trainer in known)
    needed = sum((trainer.samples_per_second or 0) * _speedup(trainer) for trainer in known)
    rates = f"they need {about} {_roughly(needed)} samples/s and get {_roughly(got)}"
    # The peak load counts, since threads rest while a trainer validates or saves but its last report still stands.
    threads, own = sum(server.threads for server in servers), pipeline.peak_busy_threads
    busy = min(sum(server.busy_threads for server in servers) - pipeline.busy_threads + own, threads)
    lacking = busy + own * (needed / got - 1 if got else 0) - threads
    if cause == "storage":
        advice = f"Storage is the limit: {rates}. Use faster storage, or add a cache step to keep a local copy."
    elif pipeline.live:
        advice = f"The live dataset is the limit: {rates}. Give it more parallel calls, or its ranks more servers."
    elif 0 < busy < threads / 2:
        advice = (
            f"Decode is the limit, yet the threads are idle {1 - busy / threads:.0%} of the time. "
            "Ask for larger batches, or serve with more --processes."
        )
    elif any(server.device == "gpu" for server in servers):  # A thread that waits for a GPU also counts as busy.
        advice = f"Decode is the limit: {rates}. Add cores or, if nvidia-smi shows the GPUs busy, GPUs with --gpus."
    else:
        cores = max(math.ceil(round(lacking, 1)), 1)
        return replace(
            verdict, advice=f"Decode is the limit: add {about} {counted(cores, 'core')}.", cores_to_add=cores
        )
    return replace(verdict, advice=advice)


def _roughly(number: float) -> str:
    return number_text(float(f"{number:.3g}"))


def _speedup(trainer: TrainerOverview) -> float:
    """How many times faster the trainer would go if it never waited."""
    working = 1 - (trainer.wait_fraction or 0)
    return 1 / working if working > 1 / _MOST_SPEEDUP else _MOST_SPEEDUP
