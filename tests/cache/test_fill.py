"""What a cache survives, and what makes it compute again."""

import os
import random
import resource
import shutil
import subprocess
import time

import psutil
import pytest

import feedline
import feedline_server as fs
from feedline_server.cache.packs import sound_pack
from feedline_server.host.tensorflow import import_tensorflow
from tests.processes import eventually, running
from tests.warming import Project, contents, flip


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, 6)


def test_only_what_has_changed_is_computed_again_and_warm_says_why(project):
    first = project.warm()
    assert (first["num_samples"], first["rebuilt"]) == (project.samples, ["frames: nothing was cached yet"])
    assert len(project.calls()) == first["computed_inputs"] == 6

    project.edit("# A slow decoder.", "# Reworded.")
    project.edit("SCALE = 1\n", "SCALE = 1\nUNRELATED = 5\n")
    assert (project.warm()["rebuilt"], project.calls()) == ([], [])

    project.write(2, 11)
    project.write(9, 9)
    report = project.warm()
    assert project.calls() == ["002.txt", "009.txt"]
    assert report["num_samples"] == project.samples + 1 + 4
    assert report["rebuilt"] == ["frames: 1 of its files changed", "frames: 1 of its files were new or not finished"]

    for old, new, part in [
        ("SCALE = 1", "SCALE = 2", "captured values"),
        ("random(300)", "random(301)", "code"),
        ("inputs, frames)", "inputs, frames, version='2')", "version"),
    ]:
        project.edit(old, new)
        assert project.warm()["rebuilt"] == [f"frames: its {part} changed"]
        assert len(project.calls()) == 7


@pytest.mark.heavy  # It starts many interpreters, and TensorFlow reads the packs.
def test_kills_at_random_moments_lose_nothing_that_was_committed(tmp_path, serve):
    kills = 10
    project, rng, committed = Project(tmp_path / "killed", 14 * kills), random.Random(kills), set()
    for _ in range(kills):
        with running(project.command("warm", project.file), env=os.environ | {"PAUSE": "0.02"}) as process:
            if rng.random() < 0.8:
                eventually(lambda: (project.root / "calls").exists() and (project.root / "calls").stat().st_size)
            time.sleep(rng.uniform(0, 0.4))
            workers = psutil.Process(process.pid).children()
            assert process.poll() is None
        eventually(lambda workers=workers: not any(w.is_running() and w.status() != "zombie" for w in workers))
        assert committed.isdisjoint(project.calls())
        # Each sample holds its input's seed as text.
        committed = {f"{seed:03}.txt" for pack in project.packs() for seed in _seeds_in(pack)}
    assert 0 < len(committed) < 14 * kills

    assert project.warm()["computed_inputs"] == 14 * kills - len(committed)
    assert committed.isdisjoint(project.calls())
    assert {path.suffix for path in project.cache.glob("samples/*/*")} == {".pack", ".json", ""}
    assert project.served(serve) == Project(tmp_path / "undisturbed", 14 * kills).served(serve)


def _seeds_in(pack):
    """By TensorFlow's own reader, which also shows that a pack is a TFRecord file."""
    head = next(iter(import_tensorflow().data.TFRecordDataset(str(pack)))).numpy()
    return [int(head[:-8].rpartition(b"\0")[2].split()[0])]


def test_no_flipped_byte_of_a_pack_goes_unnoticed(project):
    project.warm()
    pack = project.packs()[0]
    size = pack.stat().st_size
    for offset in [*range(150), *range(150, size, 97), *range(size - 700, size)]:
        flip(pack, offset)
        assert sound_pack(pack) is None
        flip(pack, offset)
    assert sound_pack(pack) is not None


@pytest.mark.parametrize("offset", [1000, -30], ids=["in a sample", "in the table"])
def test_warm_repairs_a_flipped_byte(project, offset):
    project.warm()
    project.calls()
    before = (pack := project.packs()[2]).read_bytes()
    flip(pack, offset)
    assert "damaged" in project.warm()["rebuilt"][0]
    assert len(project.calls()) == 1
    assert pack.read_bytes() == before


def test_a_running_server_repairs_damage_and_a_deleted_cache(project, serve, caplog):
    client = serve(project.file, cache_dir=project.cache)
    expected = contents(client)
    project.calls()
    flip(project.packs()[1], 1000)
    assert contents(client) == expected
    assert len(project.calls()) == 1
    assert "were damaged, and are computed again" in caplog.text

    shutil.rmtree(project.cache)
    assert contents(client) == expected


def test_a_repair_that_comes_out_differently_is_an_error_and_not_other_data(project, serve):
    client = serve(project.file, cache_dir=project.cache)
    contents(client)
    project.write(0, 4)  # As many samples, with other values.
    for pack in project.packs():
        os.truncate(pack, 0)
    with pytest.raises(
        feedline.UnavailableError, match=r"'data/000\.txt' was computed again, and came out differently"
    ):
        contents(client)


@pytest.mark.heavy
def test_two_processes_share_the_work(tmp_path):
    project = Project(tmp_path, 30)
    command, options = project.command("warm", project.file, "--threads", 1), {"env": os.environ | {"PAUSE": "0.015"}}
    with running(command, **options) as one, running(command, **options) as other:
        for process in (one, other):
            assert f"train: {project.samples} samples" in process.stdout.read()
    assert project.calls() == [f"{number:03}.txt" for number in range(30)]


def test_a_full_disk_is_a_clear_error_and_damages_nothing(project, serve, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (14_000, 14_000))  # Only the input with six samples is larger.

    result = project.run("warm", project.file, "--threads", 1, preexec_fn=limit)
    assert result.returncode == 2
    assert f"cannot write frames to the cache at {project.cache}" in result.stderr
    assert "Free some space" in result.stderr
    assert "Traceback" not in result.stderr
    assert len(project.packs()) == 3
    assert not list(project.cache.glob("samples/*/*.part"))
    assert project.warm()["computed_inputs"] == 3
    assert project.served(serve) == Project(tmp_path / "other", 6).served(serve)


def test_a_cache_that_will_not_fit_is_warned_of_early(project, serve, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 100))
    monkeypatch.setenv("PAUSE", "0.03")
    project.served(serve)
    assert "The cache of frames will not fit" in caplog.text


def test_ctrl_c_stops_a_warm_with_its_workers(project):
    options = {"env": os.environ | {"PAUSE": "30"}, "stderr": subprocess.PIPE}
    with running(project.command("warm", project.file), **options) as process:
        eventually((project.root / "calls").exists)
        workers = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(20) == 130
        assert "Warming train: 0 of 6 files" in process.stderr.read()
    assert workers
    assert not any(worker.is_running() for worker in workers)


def test_a_cache_steps_fingerprint_does_not_depend_on_how_quickly_it_was_filled(serve, tmp_path, monkeypatch):
    # Each mix of long and short texts has a form of its own, which each pack numbers for itself.
    rows = fs.Rows(
        [
            {name: "x" * (1000 if row & bit else 1) for name, bit in zip("abc", (1, 2, 4), strict=True)}
            for row in range(6)
        ]
    )
    found = set()
    for seconds in (0, 1000):
        monkeypatch.setattr("feedline_server.cache.fill._PACK_SECONDS", seconds)
        client = serve(fs.Pipeline(rows, [fs.Cache()]), cache_dir=tmp_path / str(seconds))
        assert len(client.stream(batch_size=1)) == 6
        found.add(client.pipelines()["train"].output_fingerprint)
    assert len(found) == 1
