"""Cached code is computed again when something that it reads has changed, and only then."""

import json
import os
import shutil
import sqlite3
import struct
import sys
from contextlib import closing

import pytest

import feedline_server as fs
from feedline_server.cache.packs import load_pack
from feedline_server.storage.tfrecord_frames import crc32c, header_of, trailer_of
from feedline_server.user_code.survey import digest_of_state
from tests.adapters.frameworks import require_packages
from tests.processes import run_python

FILE = """
import functools, json, logging, os, pathlib, sqlite3, subprocess, tempfile, threading
import numpy as np
import feedline_server as fs

HERE = pathlib.Path(__file__).parent
{top}

def value(path):
    with open(HERE / "calls.log", "a") as calls:
        calls.write("call\\n")
    return {expression}

def samples(path):
    yield {{"x": value(path)}}

def make():
    import tensorflow as tf
    return tf.data.Dataset.from_generator(lambda: samples(""), output_signature={{"x": tf.TensorSpec((), tf.int64)}})

inputs, rows = [str(HERE / "a.in"), str(HERE / "b.in")], fs.Rows([{{"n": 0}}])
pipelines = {{"train": {pipeline}}}
"""
WAYS = {
    "generator": "fs.Pipeline(fs.Generated(inputs, samples))",
    "step": "fs.Pipeline(rows, [fs.NumpyMap(lambda r: {'x': value('')}), fs.NumpyMap(lambda r: r), fs.Cache()])",
    "tf step": "fs.Pipeline(rows, [fs.Map(lambda r: {'x': r['n'] + value('')}), fs.Cache()])",
    "dataset": "fs.Pipeline(fs.TFDataset(make))",
}
LIBRARY = """
import os
class Tokenizer:
    def __init__(self, size): self._words = {str(n) for n in range(size)}
    def size(self): return len(self._words)
def setting(): return int(os.environ["SIDE"]) + 0 * len(os.environ.get("HOSTNAME", "")) * len(dict(os.environ))
"""


class Project:
    def __init__(self, root, serve):
        self.root, self._serve = root, serve
        root.mkdir()
        for name in ("a.in", "b.in"):
            (root / name).write_text("0")

    def define(self, expression, top="", way="generator"):
        (self.root / "pipelines.py").write_text(
            FILE.format(top=top, expression=expression, pipeline=WAYS.get(way, way))
        )

    def start(self):
        """The first sample's value, and whether anything was computed."""
        packs = self._packs()
        client = self._serve(self.root / "pipelines.py", cache_dir=self.root.parent / "cache", threads=1)
        batch = next(client.stream(batch_size=8, seed=1))
        client.server.stop()
        return int(batch.features["x"][batch.ids.argmin()]), self._packs() != packs

    def _packs(self):
        return {path: path.stat().st_mtime_ns for path in self.root.parent.glob("cache/samples/*/*.pack")}


@pytest.fixture
def project(tmp_path, serve, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(packages)
    yield Project(tmp_path / "project", serve)
    sys.modules.pop("some_library", None)


@pytest.mark.parametrize("way", WAYS)
def test_a_side_file_and_a_variable_count_in_all_cached_code(project, monkeypatch, way):
    project.define("int((HERE / ('si' + 'de')).read_text()) + int(os.getenv('SIDE', 0))", way=way)
    (side := project.root / "side").write_text("1")
    assert project.start() == (1, True)
    os.utime(side, (5, 5))
    assert project.start() == (1, False)
    side.write_text("2")
    os.utime(side, (5, 5))
    assert project.start() == (2, True)
    monkeypatch.setenv("SIDE", "10")
    assert project.start() == (12, True)
    monkeypatch.delenv("SIDE")
    assert project.start() == (2, False)


@pytest.mark.parametrize(
    ("expression", "top"),
    [
        ("int(np.loadtxt(path.replace('.in', '.txt')))", ""),
        ("once()", "@functools.cache\ndef once(): return int((HERE / ('%s.txt' % 'a')).read_text())\nonce()"),
        ("int(subprocess.check_output(['cat', HERE / 'a.txt']))", ""),
        (
            "TOKENIZER.size()",
            "import some_library\nTOKENIZER = some_library.Tokenizer(int((HERE / 'a.txt').read_text()))",
        ),
    ],
    ids=["beside the input", "read once", "read by native code", "a library's object"],
)
def test_other_ways_to_a_changed_value(project, expression, top):
    project.define(expression, top)
    (project.root / "b.txt").write_text("0")
    for number in (1, 2):
        (project.root / "a.txt").write_text(str(number))
        assert project.start() == (number, True)
    assert project.start() == (2, False)


@pytest.mark.parametrize("way", ["generator", "step"])
@pytest.mark.parametrize(
    "asks", ["(HERE / f'{len(path) > 999}.txt').exists()", "os.path.isfile(f'{HERE}/{1 > 2}.txt')"]
)
def test_a_file_that_is_only_asked_about_counts(project, asks, way):
    project.define(f"int({asks})", way=way)
    assert project.start() == (0, True)
    (project.root / "False.txt").touch()
    assert project.start() == (1, True)
    assert project.start() == (1, False)


def test_a_folder_that_the_code_makes_for_itself_does_not_count(project):
    project.define("int(os.path.isdir(out := f'{HERE}/out') or os.makedirs(out) or 1)")
    assert [project.start(), project.start()] == [(1, True), (1, False)]


@pytest.mark.parametrize("expression", ["len(os.listdir(HERE / 'words'))", "int((HERE / 'words/one.txt').exists())"])
def test_a_file_that_appears_counts(project, expression):
    project.define(expression, way="step")
    (project.root / "words").mkdir()
    assert project.start() == (0, True)
    (project.root / "words/one.txt").touch()
    assert project.start() == (1, True)


def test_a_copy_of_a_project_has_its_own_side_files(project, serve):
    project.define("int(pathlib.Path(__file__).with_name('side').read_text())", way="step")
    text = (file := project.root / "pipelines.py").read_text()
    file.write_text(text.replace('HERE / "calls.log"', "os.devnull"))
    (project.root / "side").write_text("1")
    assert project.start() == (1, True)
    project.root = shutil.copytree(project.root, project.root.with_name("copy"))
    (project.root / "side").write_text("2")
    assert project.start() == (2, True)


def test_a_library_counts_by_its_version_and_the_settings_that_it_reads(project, tmp_path, monkeypatch):
    project.define("some_library.setting()", "import some_library")
    (about := tmp_path / "site-packages/some_library-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: some_library\nVersion: 1\n")
    monkeypatch.setenv("SIDE", "1")
    assert project.start() == (1, True)
    monkeypatch.setenv("HOSTNAME", "another")
    monkeypatch.setenv("UNRELATED", "new")
    assert project.start() == (1, False)
    monkeypatch.setenv("SIDE", "2")
    assert project.start() == (2, True)
    (about / "METADATA").write_text("Name: some_library\nVersion: 2\n")
    assert project.start() == (2, True)


def test_logs_locks_and_temporary_files_do_not_count(project):
    top = (
        "LOG, LOCK = logging.getLogger('mine'), threading.Lock()\n"
        "def through_a_file():\n"
        "    with LOCK, tempfile.TemporaryDirectory() as folder:\n"
        "        LOG.warning('here')\n"
        "        subprocess.run('echo 7 > made', shell=True, cwd=folder)\n"
        "        return int(pathlib.Path(folder, 'made').read_text())"
    )
    project.define("through_a_file()", top)
    assert [project.start(), project.start()] == [(7, True), (7, False)]


def test_an_object_that_cannot_be_digested_needs_a_version_only_where_it_is_cached(serve):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:

        def look_up(record):
            return {"x": database.execute("select 5").fetchone()[0]}

        def served(*steps):
            return serve(fs.Pipeline(fs.Rows([{"n": 0}]), steps)).peek().features["x"].tolist()

        with pytest.raises(fs.PipelineError, match=r"look_up captures database, a Connection.*`version`"):
            served(fs.NumpyMap(look_up), fs.Cache())
        assert served(fs.NumpyMap(look_up)) == served(fs.NumpyMap(look_up, version="1"), fs.Cache()) == [5]


@pytest.mark.heavy
def test_the_state_of_a_model_has_one_digest_in_every_process():
    require_packages("torch")
    code = (
        "import torch; from feedline_server.user_code.survey import digest_of_state\n"
        "for seed in (1, 1, 2): torch.manual_seed(seed); print(digest_of_state(torch.nn.Linear(2, 2)))"
    )
    first, same, other = run_python(code).split()
    assert first == same != other
    assert digest_of_state(struct.Struct("i")) != digest_of_state(struct.Struct("f"))


def as_first_released(cache):
    """Takes the record out of each pack's description, which is the record before its last."""
    for path in cache.glob("samples/*/*.pack"):
        data = path.read_bytes()
        start, end = data.rindex(b'{"version"'), len(data) - 28
        about = json.dumps({k: v for k, v in json.loads(data[start:end]).items() if k != "dependencies"}).encode()
        path.write_bytes(data[: start - 12] + header_of(len(about)) + about + trailer_of(crc32c(about)) + data[-24:])
        assert load_pack(path).dependencies is None


@pytest.mark.parametrize(
    ("expression", "is_kept"),
    [
        ("3", True),
        ("int(np.loadtxt(path.replace('.in', '.txt')))", False),
        ("int(os.environ.get('SIDE', 3))", False),
    ],
)
def test_a_cache_of_the_first_release_is_kept_unless_its_code_reads_more(project, tmp_path, expression, is_kept):
    project.define(expression)
    for name in ("a.txt", "b.txt"):
        (project.root / name).write_text("3")
    project.start()
    as_first_released(tmp_path / "cache")
    assert [project.start(), project.start()] == [(3, not is_kept), (3, False)]
