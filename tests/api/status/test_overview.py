"""From what servers say to figures and words."""

import pytest

from feedline._display.verdict import overview_of
from feedline.v1 import feedline_pb2 as pb


def trainer(name="a", age=0.0, silent=0.0, batches=100, position=0, **waits):
    """In 10 s it has had 10,000 samples and 1.25 GB, which is 1 Gbit/s."""
    waited = pb.Timing(**{f"{cause}_seconds": seconds for cause, seconds in waits.items()})
    pace = pb.Pace(seconds=10, batches=batches, samples=10_000, bytes=1_250_000_000, waited=waited, position=position)
    return pb.TrainerStatus(id=name, pace=pace, pace_age_seconds=age, silent_seconds=silent)


def status(*trainers, id="one", busy=4.0, device="cpu", **facts):
    pipeline = pb.PipelineStatus(name="train", trainers=trainers, busy_threads=busy, **facts)
    return pb.Status(id=id, device=device, threads=4, busy_threads=busy, pipelines=[pipeline])


def words(*statuses):
    verdict = overview_of({f"server{number}": each for number, each in enumerate(statuses)}).verdict
    return f"{verdict.headline} {verdict.advice}".strip()


CASES = {
    "Trainers wait 38% of the time. Decode is the limit: add about 3 cores.": [status(trainer(decode=3.8))],
    "Decode is the limit: add about 8 cores.": [status(trainer(decode=5)), status(trainer(decode=5), id="two")],
    "Decode is the limit: add more than 36 cores.": [status(trainer(decode=10))],
    "yet the threads are idle 75% of the time": [status(trainer(decode=5), busy=1)],
    "add about 4 cores.": [status(trainer(decode=5, silent=9), busy=0.4, peak_busy_threads=4)],
    "they need about 1,430 samples/s": [status(trainer(storage=3))],
    "and get 1,000. Add cores or, if nvidia-smi shows the GPUs busy, GPUs": [status(trainer(decode=5), device="gpu")],
    "yet the threads are idle 90% of the time": [status(trainer(decode=5), busy=0.4, device="gpu")],
    "The live dataset is the limit": [status(trainer(decode=5), live=True)],
    "Storage is the limit: they need about 2,500 samples/s and get 1,000.": [status(trainer(storage=4, decode=2))],
    "they need about 6 Gbit/s and get 2.": [status(trainer(network=5), trainer("b", network=7.5))],
    "1 of 64 trainers waits 50% of the time.": [status(trainer(network=5), *map(trainer, map(str, range(63))))],
    "Trainers wait 4% of the time. The input keeps up": [status(trainer(decode=0.4))],
    "1 trainer is reading. None has said yet": [status(pb.TrainerStatus(id="a"))],
    "No trainer is reading. 1 of 2 servers is down.": [status(trainer(decode=5, silent=31)), "no answer"],
    "Trainers wait 0%": [status(trainer(batches=2, silent=200))],
    "The cache is being filled. 3 of 9 files": [status(warming=pb.Warming(done=3, total=9, unit="files"))],
    "cannot be served. it is broken. Mend it": [status(warming=pb.Warming(error="it is broken"))],
    "stood still for 20 s at 'a.jpg' on server1. Check the storage": [
        status(trainer(decode=5)),
        status(id="two", stall=pb.Stall(seconds=20, stage="read", key="a.jpg")),
    ],
    "No server answers.": ["no answer"],
}


@pytest.mark.parametrize("expected", CASES)
def test_the_verdict_says(expected):
    assert expected in words(*CASES[expected])


def test_the_most_pressing_pipeline_speaks_for_all():
    both = status(trainer())
    both.pipelines.add(name="validation", trainers=[trainer("b", storage=5)])
    assert words(both).startswith("validation: Trainers wait 50% of the time. Storage")


def test_the_cores_of_starved_pipelines_add_up():
    both = status(trainer(decode=5), busy=2)
    both.pipelines.add(name="validation", trainers=[trainer("b", decode=7.5)], busy_threads=2)
    both.busy_threads = 4
    assert words(both).endswith("add about 6 cores. 1 other pipeline is starved too. That makes 8 cores in all.")
    overview = overview_of({"one": both})
    assert [each.verdict.cores_to_add for each in (overview, *overview.pipelines)] == [8, 2, 6]


def test_a_fleet_counts_each_server_and_each_trainer_once():
    def history(*rates):
        return [pb.PipelineStatus.Moment(samples_per_second=rate, pending=1) for rate in rates]

    bad = [pb.BadSample(key="a.jpg")]
    one = status(trainer(age=9, position=5), history=history(1, 2, 3), bad_samples=bad, bad_samples_met=2)
    two = status(
        trainer(age=1, silent=1, position=7), id="two", history=history(10), bad_samples=bad, bad_samples_met=1
    )
    overview = overview_of({"one": one, "two": two, "one again": one})
    (pipeline,) = overview.pipelines
    assert [server.address for server in overview.servers] == ["one", "two"]
    assert [(each.position, each.silent_seconds) for each in pipeline.trainers] == [(7, 0)]
    assert (pipeline.history.samples_per_second, pipeline.history.pending) == ([1, 2, 13], [1, 1, 2])
    assert (len(pipeline.bad_samples), pipeline.bad_samples_met) == (1, 3)
