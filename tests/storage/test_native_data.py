"""The native data path under sanitizers, and its guard beside other handlers of SIGBUS."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from feedline_server.storage import native
from tests.requirements import ROOT, program, require

ROUNDS = 1_000
FAULTS = """
import faulthandler, mmap, os, resource, signal, sys
import numpy as np
from feedline_server.cache.packs import PLACE
from feedline_server.storage import native

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path, *steps = sys.argv[1:]
file = open(path, "w+b")
place = np.array([(0, 0, 1 << 16, 0, 0)], PLACE).view(np.uint8)
for step in steps:
    file.truncate(1 << 17)
    if step == "guarded":
        (packs := native.data.PackFiles(1)).add(path.encode())
        zero = np.zeros(1, np.int64)
        arguments = zero, zero, place, np.empty(0, np.uint8), zero, np.zeros(2, np.int64)
        assert packs.map(*arguments) is not None
        file.truncate(0)
        assert packs.map(*arguments) is None
        print("survived", flush=True)
    elif step == "unguarded":
        mapping = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        mapping[1 << 16]
    elif step == "kill":
        os.kill(os.getpid(), signal.SIGBUS)
    else:
        getattr(faulthandler, step)()
"""


@pytest.mark.heavy
def test_damaged_cut_and_changing_files_under_sanitizers(tmp_path):
    data = ROOT / "server/native/data"
    sources = [path for path in sorted(data.glob("*.cpp")) if not path.name.endswith("module.cpp")]
    fuzzer = Path(__file__).with_name("fuzz.cpp")
    left_out = {path.name for path in data.glob("*.h") if f'#include "{path.name}"' not in fuzzer.read_text()}
    assert left_out == {"checked_bytes.h", "module.h"}  # These hold no logic.
    flags = ["-std=c++17", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{data}"]
    flags += ["-D_GLIBCXX_ASSERTIONS", "-pthread"]
    subprocess.run([program("c++"), *flags, fuzzer, *sources, "-o", tmp_path / "fuzz"], check=True)

    result = subprocess.run([tmp_path / "fuzz", "1", str(ROUNDS), tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    verdicts = {kind: min(map(int, counts)) for kind, *counts in map(str.split, result.stdout.splitlines())}
    assert " ".join(verdicts) == "chunks file head join pack range request row snappy strip tokens value"
    assert min(verdicts.values()) > ROUNDS / 50  # Both verdicts were put to the test.


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("steps", "tracebacks"),
    [
        ("guarded guarded kill", 0),
        ("enable guarded unguarded", 1),
        ("guarded enable guarded unguarded", 1),
        ("enable guarded disable guarded unguarded", 0),
    ],
)
def test_the_guard_survives_its_own_faults_and_passes_others_on(tmp_path, steps, tracebacks):
    require(native.built, "needs the native data path")
    command = [sys.executable, "-c", FAULTS, tmp_path / "file", *steps.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout.count("survived")) == (-signal.SIGBUS, steps.split().count("guarded"))
    assert result.stderr.count("Fatal Python error: Bus error") == tracebacks


@pytest.mark.heavy
def test_the_interpreter_exits_quietly_while_threads_are_in_native_code():
    require(native.built, "needs the native data path")
    code = """
import threading, numpy as np
from feedline_server.storage import native

def work(held):
    while True:
        native.data.copy(np.empty(1 << 20, np.uint8), np.zeros(1 << 20, np.uint8))
        begun.set()

begun = threading.Event()
threading.Thread(target=work, args=[native.data.PackFiles(1)], daemon=True).start()
begun.wait()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
