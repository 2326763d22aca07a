"""`make gpu-check` can seldom be run, so what it needs of the tests is checked here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
COLLECT = """
import sys
import pytest

sys.modules.update(dict.fromkeys(["av", "imagecodecs", "pandas", "pi_heif", "tensorflow", "tifffile"]))
import benchmarks.gpu

sys.exit(pytest.main(["-q", "--collect-only", "-m", "gpu", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


@pytest.mark.heavy
def test_its_tests_and_benchmark_import_without_the_libraries_that_the_pack_leaves_out():
    paths = re.findall(r"tests/[\w/.]+", (ROOT / "scripts/gpu-check").read_text())
    command = [sys.executable, "-c", COLLECT, *paths]
    collected = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout + collected.stderr
    assert "test_guarantees.py::" in collected.stdout
