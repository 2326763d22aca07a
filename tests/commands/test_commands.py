import json
import os
import re
import signal
import socket
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import feedline
from feedline._cli import main
from feedline_server.engine import checking
from tests.folders import file_of, hanging, noise, save
from tests.processes import FEEDLINE, free_port, server_process
from tests.requirements import ROOT


def feedline_command(*arguments, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def refusal_of_serve(*arguments):
    """What `feedline serve` says when it does not start. It runs in this process, which it must leave as it is."""
    with mock.patch("signal.signal"), mock.patch("feedline_server.server.serving.dedicate_process"):
        return feedline_command("serve", "--port", 0, "--http-port", 0, *arguments, status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_prints_what_it_serves_imports_no_large_library_and_stops_cleanly_in_mid_stream(folder, tmp_path, number):
    (replaced := file_of(folder, 0)).unlink()
    save(replaced.with_suffix(".jpg"), noise(48, 64))
    environment = os.environ | {"FEEDLINE_THREADS": "3", "PYTHONPROFILEIMPORTTIME": "1"}
    with (tmp_path / "errors").open("w") as file, server_process(folder, stderr=file, env=environment) as server:
        assert "train: 40 samples, 3 classes, shuffled\n  features: uint8[224, 224, 3]" in server.summary
        assert "threads: 3" in server.summary
        with feedline.connect(server.target) as client:
            stream = client.stream(batch_size=40, epochs=None)
            next(stream)
            server.send_signal(number)
            server.communicate(timeout=60)
    errors = (tmp_path / "errors").read_text()
    assert (server.returncode, "Traceback" in errors) == (0, False)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", errors, re.MULTILINE))
    assert "numpy" in imported
    assert not imported & {"tensorflow", "pyarrow", "av", "imagecodecs", "tifffile", "ray"}


def test_a_mistake_gives_a_short_message_and_status_2(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        # In a process of its own, since gRPC would write its complaints past Python.
        command = [*FEEDLINE, "serve", folder, "--port", str(port), "--http-port", "0"]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode == 2
        unanswered = feedline_command("ls", f"127.0.0.1:{free_port()}", "--timeout", 0.1, status=2)
        said = {
            f"127.0.0.1:{port}: Address already in use. Choose another --port": ended.stderr,
            "nowhere: no such file or folder": refusal_of_serve(tmp_path / "nowhere"),
            "Choose another --http-port": refusal_of_serve(folder, "--http-port", port),
            "add --insecure": refusal_of_serve(folder, "--host", "0.0.0.0"),
            "--replicas needs --ray": refusal_of_serve(folder, "--replicas", 1),
            "no server was ready": unanswered.stderr,
        }
    for message, errors in said.items():
        assert (message in errors, errors.count("\n")) == (True, 1), errors


def test_check_reports_classes_and_each_bad_sample(folder):
    assert "Every sample is readable" in feedline_command("check", folder).stdout
    file_of(folder, 0).write_bytes(b"")
    file_of(folder, 39).write_bytes(file_of(folder, 39).read_bytes()[:200])
    text = feedline_command("check", folder, status=1).stdout
    assert "bad: class0/0000.png: " in text
    assert "2 bad samples" in text
    report = json.loads(feedline_command("check", folder, "--json", status=1).stdout)["pipelines"]["train"]
    assert (report["num_samples"], report["class_counts"]) == (40, {"class0": 13, "class1": 13, "class2": 12})
    assert [(bad["id"], bad["reason"]) for bad in report["bad_samples"]] == [(0, "empty"), (39, "truncated")]


def test_check_names_a_file_that_hangs(folder, monkeypatch):
    original = checking.check_pipeline

    async def with_a_hung_file(*arguments):
        with hanging(file_of(folder, 7)):
            return await original(*arguments)

    monkeypatch.setattr(checking, "HUNG_SECONDS", 0.5)
    monkeypatch.setattr("feedline_server.commands.check_command.check_pipeline", with_a_hung_file)
    assert "'class0/0007.png' has hung" in feedline_command("check", folder, status=2).stderr


def test_ls_lists_pipelines_and_classes(client):
    assert "    2: class2" in feedline_command("ls", client.server.target, "train").stdout
    listed = feedline_command("ls", env={"FEEDLINE_TARGET": client.server.target, "FEEDLINE_JSON": "1"})
    features = json.loads(listed.stdout)["pipelines"]["train"]["features"]
    assert features == {"name": "image", "dtype": "uint8", "shape": [8, 8, 3]}


def test_peek_prints_and_draws_the_first_batch(client, tmp_path):
    assert "class0/0007.png" in feedline_command("peek", client.server.target).stdout
    shown = feedline_command("peek", client.server.target, "--json", "--image", tmp_path / "batch.png")
    assert [(row["id"], row["class"]) for row in json.loads(shown.stdout)["rows"]] == [(n, "class0") for n in range(8)]
    with Image.open(tmp_path / "batch.png") as sheet:
        assert np.array_equal(np.asarray(sheet)[16:24, 16:24], client.peek().features[5])


def test_bench_measures_the_rate(client):
    result = json.loads(feedline_command("bench", client.server.target, "--seconds", 0.2, "--json").stdout)
    assert result["samples"] == 40 * result["batches"] > 0
    assert "samples/s" in feedline_command("bench", client.server.target, "--seconds", 0.1).stdout


@pytest.mark.filterwarnings("default::feedline.BadSampleWarning")
def test_names_cannot_steer_the_terminal(serve, tmp_path):
    save(tmp_path / "[red]\x1b[2J" / "[bold]\n.png")
    (tmp_path / "[red]\x1b[2J" / "\x1b]0;title\a.png").write_bytes(b"")
    target = serve(tmp_path).server.target
    outputs = [feedline_command("peek", target, color=True).output]
    outputs.append(feedline_command("ls", target, "train", color=True).output)
    outputs.append(feedline_command("check", tmp_path, status=1, color=True).output)
    for output in outputs:
        assert r"[red]\x1b[2J" in output
        assert "\x1b" not in output


@pytest.mark.heavy
def test_the_demo_runs(tmp_path):
    result = subprocess.run([sys.executable, ROOT / "examples/demo.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(text in result.stdout for text in ("Epoch 1: 900 images", "images/s", "Queue depth"))
    with Image.open(tmp_path / "out/batch.png") as picture:
        assert picture.width > 1000
