import json
import logging
import os
import re
import signal
import subprocess
import threading
import warnings

import pytest

import feedline
from feedline._display import logs as _logs
from tests.commands.test_commands import feedline_command
from tests.folders import numbered_folder
from tests.processes import FEEDLINE, running

log = logging.getLogger("feedline")
UNSET = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


def test_text_is_one_safe_line_with_its_level(capsys):
    with _logs.logging_in(_logs.LogStyle(with_times=True)):
        log.debug("unseen")
        log.info("Reloaded.")
        log.warning("%s", "a\x1b[2J")
        logging.getLogger("other").info("unseen")
        logging.getLogger("other").error("broken")
    lines = re.findall(r"^[\d-]{10} [\d:]{8} (.*)", capsys.readouterr().err, re.MULTILINE)
    assert lines == ["Reloaded.", r"Warning: a\x1b[2J", "Error: other: broken"]


@pytest.mark.filterwarnings("default")
def test_json_takes_in_warnings_and_the_failures_of_threads(capsys):
    with _logs.logging_in(_logs.LogStyle("json", "warning")):
        log.info("unseen")
        warnings.warn("two\nlines", stacklevel=1)
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
    warning, failure = entries(capsys.readouterr().err)
    assert (warning["level"], warning["message"], warning["pid"]) == ("warning", "two\nlines", os.getpid())
    assert (failure["level"], "ZeroDivisionError" in failure["traceback"]) == ("error", True)


def test_a_warning_that_keeps_coming_is_counted(capsys):
    with _logs.logging_in(_logs.LogStyle()):
        for second in (*range(50), 61):
            log.handle(logging.makeLogRecord({"name": "feedline", "levelno": 30, "msg": "again", "created": second}))
    lines = capsys.readouterr().err.splitlines()
    assert (len(lines), lines[-1].endswith("again (and 47 more like it before)")) == (4, True)


def test_mistakes_and_warnings_of_commands_follow_the_flags(tmp_path):
    for arguments in (["check", tmp_path / "nowhere"], ["ls", "nonsense"], ["warm", "--threads", 0, "."]):
        (entry,) = entries(feedline_command(*arguments, status=2, env={"FEEDLINE_LOG_FORMAT": "json"}).stderr)
        assert entry["level"] == "error"
    (numbered_folder(tmp_path, 4) / "class9").mkdir()
    assert feedline_command("check", tmp_path).stderr.startswith("Warning: ")
    assert feedline_command("check", tmp_path, "--log-level", "error").stderr == ""


CRASHES = """
import os
os.write(2, b"I0000 00:00:1.2 3 port.cc:153] oneDNN custom operations are on.\\n")
os.write(2, b"F0000 00:00:1.2 3 cpu_feature_guard.cc:35] compiled to use AVX\\n")
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("level", ["info", "debug"])
def test_a_crash_while_tensorflow_loads_keeps_its_last_words(tmp_path, level):
    (tmp_path / "tensorflow.py").write_text(CRASHES)
    (file := tmp_path / "pipelines.py").write_text("import tensorflow")
    ended = subprocess.run([*FEEDLINE, "check", file, "--log-level", level], capture_output=True, text=True, env=UNSET)
    assert (ended.returncode, "compiled to use AVX" in ended.stderr) == (-signal.SIGKILL, True)
    assert ("oneDNN" in ended.stderr) == (level == "debug")


EVERYWHERE = """
import logging, os
import tensorflow as tf
import feedline_server as fs

if "_FEEDLINE_WORKER" not in os.environ:
    logging.getLogger("mine").warning("Opened.")

def numbers(count):
    yield from ({"x": int(number)} for number in tf.range(count))

pipelines = {"train": fs.Pipeline(fs.Generated([(3,)], numbers))}
"""


@pytest.mark.heavy
def test_a_server_with_secondaries_and_workers_writes_only_its_own_json(tmp_path):
    (file := tmp_path / "pipelines.py").write_text(EVERYWHERE)
    flags = ["--port", 0, "--http-port", 0, "--threads", 2, "--processes", 2, "--cache-dir", tmp_path / "cache"]
    command = [*FEEDLINE, "serve", file, *flags, "--log-format", "json"]
    with running(command, stderr=subprocess.STDOUT, env=UNSET) as server:
        seen = []
        while not seen or "target" not in seen[-1]:
            seen.append(json.loads(server.stdout.readline()))
        with feedline.connect(seen[-1]["target"]) as client:
            assert sorted(next(client.stream(batch_size=3)).features["x"]) == [0, 1, 2]
        server.terminate()
        seen += entries(server.stdout.read())
    assert len({entry["pid"] for entry in seen if entry["message"] == "Opened."}) == 2
    assert ({entry["logger"] for entry in seen}, seen[-1]["message"]) == ({"feedline", "mine"}, "Stopped.")
