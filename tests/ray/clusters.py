"""A real Ray cluster on loopback, with a tree of processes for each node, that contacts nothing else."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.processes import FEEDLINE, eventually, free_port, running

_ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray finds a node's address by way of a public name server's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_FOR_TESTS = {
    # A killed node refuses at once, so it is soon known dead. A slow one still has its time.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
    "RAY_memory_monitor_refresh_ms": "0",  # Other programs' memory must not end a process here.
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # At the default of 15, the tests that run beside these would starve the workers.
    "RAY_AUTH_MODE": "token",
}


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))  # Short, since it holds sockets.
        self.address = f"127.0.0.1:{free_port()}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        own = {"RAY_TMPDIR": str(self.folder), "HOME": str(self.folder), "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment = inherited | _ON_LOOPBACK | _FOR_TESTS | own
        self._nodes = {}

    def start(self, name, **variables):
        """Processes there find its name under NODE."""
        (temporary := self.folder / f"tmp-{name}").mkdir(exist_ok=True)
        command = [sys.executable, Path(__file__).with_name("node.py"), name, self.address]
        environment = self.environment | {"NODE": name, "TMPDIR": str(temporary)} | variables
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._nodes[name] = node = subprocess.Popen(command, env=environment, text=True, **pipes)
        assert node.stdout.readline() == "ready\n"

    def kill(self, name):
        """All at once, as a power cut does."""
        processes = self._processes(name)
        for send in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    send(process)
        with self._nodes.pop(name):
            eventually(lambda: not any(map(is_alive, processes)))

    def feedlines(self, *names):
        """Feedline's processes on these nodes, or on all."""
        found = []
        for process in [process for name in names or self._nodes for process in self._processes(name)]:
            with suppress(psutil.NoSuchProcess):
                title = " ".join(process.cmdline())
                found += [process] * (title.startswith("ray::Feedline") or "feedline_server" in title)
        return found

    def scratch_folders(self):
        return [folder for name in self._nodes for folder in self.folder.glob(f"tmp-{name}/feedline-ray-*")]

    @contextmanager
    def running(self, *words):
        command = [*FEEDLINE, *words, "--ray", self.address]
        with running(command, env=self.environment, stderr=subprocess.PIPE) as process:
            yield process
        eventually(lambda: not self.feedlines())

    def run(self, *words):
        with self.running(*words) as process:
            out, err = process.communicate()
        assert "Traceback" not in err or process.returncode == 0
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def close(self):
        for name in reversed(list(self._nodes)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _processes(self, name):
        root = psutil.Process(self._nodes[name].pid)
        return [root, *root.children(recursive=True)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
