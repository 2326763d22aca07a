"""`feedline warm --ray` on a real cluster."""

import json
import signal
import sys
from collections import Counter

import pytest
from click.testing import CliRunner

from feedline._cli import main
from tests.folders import noise, save
from tests.processes import eventually, free_port
from tests.warming import Project

# Each call is logged with its node, and waits until the file `gate` has more bytes than its input's number.
# Neither is read in a way that the cache would count.
GATED = """\
calls.write(f"{posix.environ.get(b'NODE', b'local').decode()}:{os.path.basename(path)}\\n")
    print("a generator's chatter")
    while (HERE / "gate").exists() and os.path.getsize(HERE / "gate") <= int(pathlib.Path(path).stem):
        time.sleep(0.02)
"""

EVERY_FILL = """
import pathlib, posix
import numpy as np
import feedline_server as fs

def note(what):
    with open(pathlib.Path(__file__).parent / "calls", "a") as calls:
        calls.write(f"{posix.environ.get(b'NODE', b'local').decode()}:{what}\\n")

def rows(number):
    note("generator")
    if number == 3:
        raise ValueError("no such recording")
    for row in range(5):  # The first input takes several chunks.
        yield {"x": np.random.default_rng([number, row]).random(10 if number else 250_000), "label": row}

def is_odd(record):
    note("filter")
    return record["label"] % 2

def halved(record):
    note("map")
    return {**record, "x": record["x"] / 2}

pipelines = {
    "rows": fs.Pipeline(fs.Generated(range(12), rows), [fs.Filter(is_odd), fs.NumpyMap(halved), fs.Cache()]),
    "resized": fs.Pipeline(fs.ImageFolder("photos"), [fs.Resize(short_side=24), fs.Cache(), fs.RandomCrop(16)]),
    "photos": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomCrop(16)]),
}
"""


def gated(root, inputs):
    project = Project(root, inputs)
    project.edit('calls.write(os.path.basename(path) + "\\n")\n', GATED)
    (root / "gate").touch()
    (root / "calls").touch()
    project.begun = lambda: [tuple(call.split(":")) for call in (root / "calls").read_text().split()]
    return project


def warm(project):
    return "warm", project.file, "--cache-dir", project.cache, "--json"


def packs(cache):
    return {path.relative_to(cache): path.read_bytes() for path in cache.glob("samples/*/*.pack")}


@pytest.mark.heavy
def test_with_a_node_killed_midway_and_another_joining_the_samples_are_those_of_a_local_warm(cluster, tmp_path, serve):
    project = gated(tmp_path, 24)
    with cluster.running(*warm(project)) as process:
        eventually(lambda: len(project.begun()) == 4, 60)
        (tmp_path / "gate").write_bytes(bytes(8))
        eventually(lambda: len(project.begun()) == 12)
        in_flight = {name for node, name in project.begun() if node == "second" and name >= "008"}
        cluster.kill("second")
        cluster.start("second", NODE="newcomer")
        eventually(lambda: [node for node, _ in project.begun()].count("newcomer") == 2, 60)
        (tmp_path / "gate").write_bytes(bytes(24))
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert "Warming train: " in err
    assert "Its inputs in flight are done again" in err
    assert len(in_flight) == 2
    twice = Counter(name for _, name in project.begun()) - Counter(f"{number:03}.txt" for number in range(24))
    assert twice == Counter(in_flight)
    assert not list(project.cache.glob("samples/*/*.part"))

    project.calls()
    stored, served = packs(project.cache), project.served(serve)
    assert project.calls() == []
    project.cache = tmp_path / "local"
    assert json.loads(out)["pipelines"]["train"] == project.warm()
    assert (stored, served) == (packs(project.cache), project.served(serve))


@pytest.mark.heavy
def test_every_kind_of_fill_is_done_on_the_nodes_as_it_is_locally(cluster, tmp_path, serve):
    project = Project(tmp_path, 0)
    project.file.write_text(EVERY_FILL)
    for number in range(20):
        save(tmp_path / f"photos/class{number % 2}/{number}.jpg", noise(64, 80, number))
    result = cluster.run(*warm(project))
    assert result.returncode == 0, result.stderr
    assert "rows failed on '3': ValueError: no such recording" in result.stderr
    calls = Counter((call.split(":")[1], call.startswith("local")) for call in project.calls())
    assert (calls["generator", False], calls["filter", False]) == (12, 55)
    assert calls["map", False] >= 22  # Opening the pipeline calls it too.
    assert cluster.scratch_folders() == []

    def outcome(report):
        client = serve(project.file, cache_dir=project.cache)
        eventually(lambda: client.pipelines()["rows"].num_samples)
        facts = {name: {**facts, "stored_bytes": facts["stored_bytes"] > 0} for name, facts in report.items()}
        return facts, {name: info.output_fingerprint for name, info in client.pipelines().items()}

    on_ray = outcome(report := json.loads(result.stdout)["pipelines"])
    assert report["photos"]["computed_inputs"] == 20
    project.cache = tmp_path / "local"
    assert on_ray == outcome(project.json("warm", project.file)["pipelines"])


@pytest.mark.heavy
def test_ctrl_c_keeps_what_is_done_and_leaves_nothing_on_the_nodes(cluster, tmp_path):
    project = gated(tmp_path, 8)
    with cluster.running(*warm(project), "--threads", 1) as process:
        eventually(lambda: len(project.begun()) == 2, 60)
        (tmp_path / "gate").write_bytes(bytes(3))
        eventually(lambda: len(project.begun()) == 5)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode, "Traceback" in err, "Stopped." in err) == (130, False, True)
    assert (len(project.packs()), len(project.begun()), cluster.scratch_folders()) == (3, 5, [])


@pytest.mark.heavy
def test_a_node_that_finds_other_data_is_named(cluster, tmp_path):
    project = Project(tmp_path, 4)
    project.edit("fs.Generated(inputs,", "fs.Generated(inputs[1:] if 'NODE' in os.environ else inputs,")
    result = cluster.run(*warm(project))
    assert (result.returncode, project.packs()) == (2, [])
    assert "train: on the Ray node 127.0.0.1 (" in result.stderr
    assert "it finds other data: frames has 3 files there, not 4. Every node must see" in result.stderr


@pytest.mark.heavy
def test_a_sample_that_ends_each_process_is_named_in_the_end(cluster, tmp_path):
    project = Project(tmp_path, 0)
    project.file.write_text(
        "import os, feedline_server as fs\n"
        "pipelines = {'train': fs.Pipeline(fs.Rows([{'x': 1}]), [fs.Filter(lambda record: os.kill(os.getppid(), 9))])}"
    )
    result = cluster.run(*warm(project))
    assert result.returncode == 2
    assert "3 processes on Ray have ended while" in result.stderr


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", "cannot reach a Ray cluster at 127.0.0.1:"),
        ("ray://127.0.0.1:{port}", "--ray takes the host:port of the cluster's head"),
        ("local", "--ray takes the host:port of the cluster's head"),
        ("auto", "--ray needs Ray"),
    ],
)
def test_a_wrong_address_or_a_missing_ray_is_a_clear_error(tmp_path, monkeypatch, address, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    words = ["warm", str(Project(tmp_path, 1).file), "--ray", address.format(port=free_port())]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (result.exit_code, message in result.stderr) == (2, True)
