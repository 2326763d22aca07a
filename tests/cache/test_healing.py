"""A fill that fails or hangs holds up no other, and goes on by itself."""

import os
import resource
import signal
import subprocess
import time

import psutil
import pytest

import feedline
import feedline_server as fs
from tests.capped import capped_server
from tests.processes import eventually, running
from tests.warming import Project, contents


def test_a_stuck_fill_says_so_and_lets_later_pipelines_warm(serve, tmp_path, monkeypatch):
    def stuck(number):
        while number == 2 and not (tmp_path / "gate").exists():
            time.sleep(0.02)
        yield {"x": number}

    def sound(number):
        yield {"x": number}

    monkeypatch.setattr("feedline_server.cache.meter.STILL_SECONDS", 0.3)
    pipelines = {each.__name__: fs.Pipeline(fs.Generated(range(4), each)) for each in (stuck, sound)}
    client = serve(pipelines, threads=1)
    assert sorted(next(client.stream("sound", batch_size=4)).features["x"]) == [0, 1, 2, 3]

    eventually(lambda: "'2' has made no progress" in client.pipelines()["stuck"].warming.obstacle)
    assert client.pipelines()["stuck"].warming.seconds_left is None
    (tmp_path / "gate").touch()
    assert sorted(next(client.stream("stuck", batch_size=4)).features["x"]) == [0, 1, 2, 3]


@pytest.mark.heavy
def test_a_server_takes_over_from_one_that_has_frozen_which_does_no_harm_when_it_thaws(tmp_path, serve, monkeypatch):
    monkeypatch.setattr("feedline_server.cache.claims.FROZEN_SECONDS", 1.0)
    project = Project(tmp_path / "shared", 6)
    with capped_server(project.file, "--cache-dir", project.cache, env=os.environ | {"PAUSE": "0.3"}) as frozen:
        eventually((project.root / "calls").exists)
        family = [psutil.Process(frozen.pid), *psutil.Process(frozen.pid).children(recursive=True)]
        for member in family:
            member.send_signal(signal.SIGSTOP)
        try:
            assert list(project.cache.glob("samples/*/*.claim"))
            client = serve(project.file, cache_dir=project.cache)
            expected = contents(client)
        finally:
            for member in family:
                member.send_signal(signal.SIGCONT)
        with feedline.connect(frozen.target) as thawed:
            assert contents(thawed) == expected
    assert contents(client) == expected == Project(tmp_path / "alone", 6).served(serve)


@pytest.mark.heavy
def test_a_slow_input_of_a_living_process_is_not_taken_over(tmp_path, serve, monkeypatch):
    monkeypatch.setattr("feedline_server.cache.claims.FROZEN_SECONDS", 2.0)
    project = Project(tmp_path, 1)
    project.edit("    seed = ", "    time.sleep(5)\n    seed = ")
    with running(project.command("warm", project.file)):
        eventually((project.root / "calls").exists)
        project.served(serve)
    assert project.calls() == ["000.txt"]


@pytest.mark.heavy
def test_a_trainer_waits_out_a_full_disk_and_is_told_why_if_that_takes_too_long(tmp_path, serve):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (14_000, resource.RLIM_INFINITY))  # One input is larger.

    project, options = Project(tmp_path / "full", 6), {"preexec_fn": fill_the_disk, "stderr": subprocess.DEVNULL}
    with capped_server(project.file, "--cache-dir", project.cache, **options) as server:
        with feedline.connect(server.target, timeout=1) as client:
            eventually(lambda: "Free some space" in client.pipelines()["train"].warming.obstacle)
            with pytest.raises(feedline.StalledError, match="cannot write frames to the cache"):
                client.stream(batch_size=2)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        with feedline.connect(server.target) as client:
            assert contents(client) == Project(tmp_path / "other", 6).served(serve)


def test_a_pipeline_that_was_refused_for_its_cache_folder_is_served_once_that_is_mended(tmp_path, serve):
    project = Project(tmp_path, 2)
    project.cache.mkdir()
    (project.cache / "samples").touch()
    client = serve(project.file, cache_dir=project.cache, threads=1)
    with pytest.raises(feedline.UnavailableError, match="Make that folder writable"):
        client.stream(batch_size=2)
    (project.cache / "samples").unlink()
    eventually(lambda: client.pipelines()["train"].num_samples == project.samples)


def test_what_the_summary_could_not_yet_say_is_logged_after_the_fill(tmp_path, serve, caplog):
    def slow(sample):
        time.sleep(0.2)
        return sample

    caplog.set_level("INFO", "feedline")
    (tmp_path / "rows.csv").write_text("a;b\n1;2\n3;4\n")
    serve(fs.Pipeline(fs.Csv(tmp_path / "rows.csv"), [fs.NumpyMap(slow), fs.Cache()])).stream(batch_size=1).close()
    eventually(lambda: "train: " in caplog.text.partition("train is warm")[2])
