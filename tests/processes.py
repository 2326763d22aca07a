"""Real processes, and what can be seen of a server from outside."""

import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, nullcontext, suppress

import psutil
from prometheus_client.parser import text_string_to_metric_families

FEEDLINE = [sys.executable, "-m", "feedline"]


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server_process(path, *flags, command=FEEDLINE, watch=nullcontext, **options):
    """The process, with its `summary`, `target` and `http_url`."""
    words = ["serve", path, "--port", 0, "--http-port", 0, *flags]
    with running([*command, *words], **options) as process, watch(process):
        process.summary = ""
        while "Metrics at" not in process.summary:
            line = process.stdout.readline()
            assert line, "the server did not start"
            process.summary += line
        process.target = re.search(r"^Serving on (\S+)", process.summary, re.MULTILINE)[1]
        process.http_url = re.search(r"^Metrics at (\S+)/metrics", process.summary, re.MULTILINE)[1]
        yield process


def children_running(module, parent=None):
    """The live child processes that Feedline has started to run a module."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] * (module in child.cmdline())
    return found


def run_python(code, *arguments, python=sys.executable, **options):
    result = subprocess.run([python, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(url):
    """The status and the text."""
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def metric(server, name, **labels):
    """The sum of the series with these labels."""
    families = text_string_to_metric_families(get(f"{server.http_url}/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.name == f"feedline_{name}"]
    matching = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    assert matching, f"no series feedline_{name}{labels}"
    return sum(matching)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
