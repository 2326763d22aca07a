import platform

import pytest

from feedline_server.host import allocator
from tests.processes import run_python

FREE_AND_LOOK = """
from feedline_server.host.allocator import MemoryTrimmer, _resident, keep_freed_memory

keep_freed_memory()
blocks = [b"x" * (1 << 20) for _ in range(200)]
del blocks[::2]
for room in (2, 1.05):
    before = _resident()
    MemoryTrimmer(int(before * room)).look()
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
def test_freed_memory_is_given_back_only_near_the_limit():
    assert [int(mib) > 90 for mib in run_python(FREE_AND_LOOK).split()] == [False, True]
