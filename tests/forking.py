"""Child processes that are forked from one that has already imported Feedline, which saves a second for each.

The tests that run a command or a script still start their workers as the product does.
"""

import multiprocessing.forkserver
import os
import subprocess
import sys
import threading

import pytest

from feedline_server.host import children
from feedline_server.user_code import worker_main, workers  # noqa: F401 (the fork server imports it for all workers)

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])
_STARTING = threading.Lock()


class ForkedChild(children.ChildProcess):
    def __init__(self, module, *, env=None, stdout=None):
        self._connection, theirs = _CONTEXT.Pipe()
        with theirs, _STARTING:
            self._process = _Process(target=_run, args=(module, theirs, dict(env or os.environ)))
            self._process.start()
            # Each start polls the other children, and two threads that poll one child lose its status.
            multiprocessing.process._children.discard(self._process)
        self.send(sys.argv)


class _Process(_CONTEXT.Process):
    """Adds the methods of `subprocess.Popen`."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode


def _run(module, connection, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    children._run_child(module, os.dup(connection.fileno()), os.getppid())


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    multiprocessing.forkserver.ensure_running()  # It would not find this module once a test has changed the folder.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "ChildProcess", ForkedChild)
        yield
