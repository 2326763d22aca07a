import platform
import subprocess
import sys

import pytest

from feedline_server.host import allocator

FREE_AND_LOOK = """
import sys
from feedline_server.host.allocator import MemoryTrimmer, _resident, keep_freed_memory

keep_freed_memory()
blocks = [b"x" * (1 << 20) for _ in range(200)]
del blocks[::2]
before = _resident()
MemoryTrimmer(int(before * float(sys.argv[1]))).look()
print((before - _resident()) >> 20)
"""


def test_one_peak_does_not_end_the_trimming(monkeypatch):
    monkeypatch.setattr(allocator, "_LOOK_SECONDS", -1)
    trimmer, trimmed = allocator.MemoryTrimmer(1600 << 20), []
    trimmer._trim = lambda _: trimmed.append(mib)
    monkeypatch.setattr(allocator, "_resident", lambda: mib << 20)
    for mib in (2100, 2105, 1000, 1500):  # noqa: B007
        trimmer.look()
    assert trimmed == [2100, 1500]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("room", "given_back"), [(1.05, True), (2, False)])
def test_freed_memory_is_given_back_only_near_the_limit(room, given_back):
    mib = int(subprocess.run([sys.executable, "-c", FREE_AND_LOOK, str(room)], capture_output=True, check=True).stdout)
    assert (mib > 90) == given_back
