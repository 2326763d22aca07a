"""A node's view of the command's caches, with both sides in this process."""

import os
import shutil
import tempfile
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest

from feedline_server import PipelineError
from feedline_server.cache.work import LaneLostError
from feedline_server.pipelines.opening import PipelineSettings, open_catalog
from feedline_server.ray.warm_worker import CatalogCopy, scratch_folder
from feedline_server.ray.warming import CacheSender
from tests.processes import run_python
from tests.warming import Project, flip

STEPS = "[fs.Filter(lambda record: record['labels'][0] != 1), fs.NumpyMap(lambda record: record), fs.Cache()]"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_THREADS", "1")
    return Project(tmp_path, 9)


@pytest.fixture
def opened(project, tmp_path):
    with ExitStack() as stack:
        settings = PipelineSettings().changed(threads=1).changed
        yield lambda cache: stack.enter_context(open_catalog(project.file, settings(cache_dir=tmp_path / cache)))


def copy_of(sender, catalog):
    return CatalogCopy(catalog, lambda request, path: path.write_bytes(b"".join(sender.chunks(request))), 1)


def test_later_fills_borrow_earlier_ones_in_bounded_space_and_have_damage_repaired(
    project, opened, tmp_path, monkeypatch
):
    monkeypatch.setattr("feedline_server.ray.warm_worker.BORROWED_BYTES", 1)
    project.edit("fs.Generated(inputs, frames)", f"fs.Generated(inputs, frames), {STEPS}")
    command, node, titles = opened("cache"), opened("node"), []
    copy = copy_of(sender := CacheSender(command), node)
    command.open("train")
    while fill := command.awaited.get("train"):
        work = copy.work_of(sender.task("train", fill.work))
        assert work is not fill.work
        fill.run(lambda: None, lanes=lambda work=work: {0: work.lane})
        titles.append(work.what)
        if len(titles) == 1:
            flip(fill.path_of(5), 1000)
            project.calls()
        command.open("train")

    assert len(titles) == 3
    assert project.calls() == ["005.txt"]
    assert len(list(node.caches_of("train")[0].fill.store.folder.glob("*.pack"))) == 2
    shutil.move(project.cache, tmp_path / "mirrored")
    project.warm()
    (alone := opened("cache")).open("train")
    assert alone.pipelines["train"].info.output_fingerprint == command.pipelines["train"].info.output_fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda project: project.edit("random(300)", "random(301)"), "frames differs there in its code"),
        (lambda project: project.edit("SCALE = 1", "SCALE = 2"), "frames differs there in its captured values"),
        (lambda project: project.edit('{"train"', '{"other"'), "no pipeline 'train'"),
        (lambda project: project.write(20, 1), "frames has 10 files there, not 9"),
        (lambda project: os.utime(project.root / "data/004.txt", (1, 1)), "'data/004.txt' has another size or mod"),
    ],
)
def test_other_code_or_data_is_named(project, opened, change, message):
    (command := opened("cache")).open("train")
    change(project)
    with pytest.raises(PipelineError, match=message):
        copy_of(sender := CacheSender(command), opened("node")).work_of(
            sender.task("train", command.awaited["train"].work)
        )


def test_the_last_input_is_done_even_if_its_lane_is_lost_after_the_others_have_ended(project, opened):
    (catalog := opened("cache")).open("train")
    fill, lanes = catalog.awaited["train"], {}

    def doomed(inputs, pack, report):
        while len(fill.contents.missing(np.arange(9))) > 1:
            fill.stopped.wait(0.01)
        del lanes["doomed"]
        raise LaneLostError

    lanes |= {"doomed": lambda stopped: nullcontext(doomed), "sound": fill.work.lane}
    fill.run(lambda: None, lanes=lanes.copy)
    assert (list(lanes), fill.contents.whole, len(project.calls())) == (["sound"], True, 9)


def test_scratch_of_a_killed_process_is_removed_and_that_of_a_live_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as live:
        code = "import os, feedline_server.ray.warm_worker as s\nwith s.scratch_folder(): os._exit(0)"
        run_python(code, env=os.environ | {"TMPDIR": str(tmp_path)})
        assert len(list(tmp_path.iterdir())) == 2
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {live, new}
    assert not list(tmp_path.iterdir())
