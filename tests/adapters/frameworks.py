"""Runs a framework in processes of its own. Keras has one backend a process, and devices are fixed at the start."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from tests.processes import free_port
from tests.requirements import ROOT, require

HERE = Path(__file__).parent
ON_LOOPBACK_AND_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
}
WITHOUT_TENSORFLOW = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, HERE / "without_tensorflow")))}


def require_packages(*names):
    for name in names:
        require(find_spec(name), f"needs {name}: pip install '.[test-all]'")


def torchrun(processes):
    meeting = "--master-addr", "127.0.0.1", "--master-port", free_port(), "--local-addr", "127.0.0.1"
    return ["-m", "torch.distributed.run", "--nproc-per-node", processes, *meeting]


def python(*arguments, status=0, **environment):
    """What the command printed, on both of its outputs."""
    environment = os.environ | ON_LOOPBACK_AND_CPU | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            output = process.communicate(timeout=170)[0].decode()
        except subprocess.TimeoutExpired as expired:
            output = f"It hung after printing: {(expired.output or b'').decode()}"
        finally:
            with suppress(psutil.NoSuchProcess):
                for left in [*process.children(recursive=True), process]:
                    left.kill()
        assert process.wait() == status, output
    return output


def run_cases(target, *names, **environment):
    """Runs the tests in these files, which pytest does not collect by itself."""
    files = [HERE / f"{name}_cases.py" for name in names]
    options = "-q", "--tb=short", "--timeout=60", "--maxfail=2", "--durations=5", "-pno:cacheprovider"
    print(python("-m", "pytest", *options, *files, SERVED_FOR_CASES=target, **environment))
