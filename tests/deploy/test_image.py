"""The scripts that go into the images."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.deploy.settings import unknown_flags
from tests.processes import free_port
from tests.requirements import ROOT


def run(script, *arguments, **variables):
    command = [sys.executable, ROOT / "docker/image" / script, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_health_check_passes_only_while_the_server_is_ready(serve, folder):
    scanning, go_on, port = threading.Event(), threading.Event(), free_port()

    def health():
        result = run("healthcheck.py", FEEDLINE_HTTP_PORT=str(port))
        return result.returncode, result.stderr[:9]

    @contextmanager
    def held(*task):
        scanning.set()
        go_on.wait(60)
        yield lambda count: None

    before = health()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(serve, folder, http_port=port, progress=held)
        scanning.wait(60)
        during = health()
        go_on.set()
        starting.result()
    assert [before, during, health()] == [(1, "No answer"), (1, "Not ready"), (0, "")]


def test_the_requirements_follow_extras_within_extras_and_never_name_the_project():
    def names(*extras):
        return set(re.findall(r"^[\w-]+", run("requirements.py", ROOT / "pyproject.toml", *extras).stdout, re.M))

    assert "tensorflow" in names()
    assert names("storage", "gpu") - names() >= {"obstore", "nvidia-cuda-nvrtc-cu12"}
    assert "feedline" not in names("gpu", "dev")
    mistake = run("requirements.py", ROOT / "pyproject.toml", "tpu")
    assert (mistake.returncode, mistake.stdout, "no extra 'tpu'" in mistake.stderr) == (1, "", True)


def test_the_dockerfile_copies_only_what_its_context_has_and_sets_real_flags():
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = " ".join(re.findall(r"^COPY (?:--\S+ )*(.*) \S+$", dockerfile, re.MULTILINE)).split()
    assert "server" in copied
    for path in copied:
        assert (ROOT / path).exists()
        assert any((ROOT / path).is_relative_to(ROOT / folder) for folder in kept), path
    assert unknown_flags(re.findall(r"FEEDLINE_\w+", dockerfile)) == []
