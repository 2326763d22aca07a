"""The pixel loops give the same bytes with every set of instructions, also those that this processor lacks."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.requirements import ROOT, program, require

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

HERE, NATIVE = Path(__file__).parent, ROOT / "server/native"


def build(compiler, flags, versions, folder):
    sources = [HERE / "compare_loops.cpp", NATIVE / "pixel_loops.cpp", NATIVE / "taps.cpp", *versions]
    subprocess.run([compiler, "-std=c++17", f"-I{NATIVE}", *flags, *sources, "-o", folder / "compare"], check=True)
    return folder / "compare"


def passed(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_neon_under_emulation(tmp_path):
    compiler, emulator = program("aarch64-linux-gnu-g++"), program("qemu-aarch64")
    compare = build(compiler, ["-O1", "-static"], [NATIVE / "pixel_loops_neon.cpp"], tmp_path)
    assert passed(emulator, compare, "neon") == ["neon"]


def test_avx2_and_emulated_avx512_keep_to_their_buffers_and_bytes(extension, tmp_path):
    if platform.machine() != "x86_64" or extension.INSTRUCTIONS == "portable":
        pytest.skip("this processor has no AVX2")
    require(Path("/usr/include/simde").exists(), "needs SIMDe's headers (libsimde-dev)")
    versions = [NATIVE / "pixel_loops_avx2.cpp", HERE / "emulated_avx512.cpp"]
    compare = build(program("c++"), ["-O1", "-mavx2", "-fsanitize=address", "-Wno-psabi"], versions, tmp_path)
    assert passed(compare, "avx2", "avx512") == ["avx2", "avx512"]
