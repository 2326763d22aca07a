import platform

import pytest

from feedline_server.host import ceiling
from tests.processes import run_python

FREE_AND_LOOK = """
from feedline_server.host.allocator import keep_freed_memory
from feedline_server.host.ceiling import MemoryCeiling, held_bytes

keep_freed_memory()
blocks = [b"x" * (1 << 20) for _ in range(200)]
del blocks[::2]
for room in (2, 1.05):
    before = held_bytes()
    MemoryCeiling(int(before * room), lambda: 0).look()
    print((before - held_bytes()) >> 20)
"""


def test_workers_count_and_one_peak_does_not_end_the_trimming(monkeypatch):
    monkeypatch.setattr(ceiling, "_LOOK_SECONDS", -1)
    watched, trimmed = ceiling.MemoryCeiling(2000 << 20, lambda: 400 << 20), []
    monkeypatch.setattr(ceiling, "give_back_freed_memory", lambda: trimmed.append(mib))
    monkeypatch.setattr(ceiling, "held_bytes", lambda: mib << 20)
    for mib in (2100, 2105, 1000, 1500):  # noqa: B007
        watched.look()
    assert trimmed == [2100, 1500]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_given_back_only_near_the_limit():
    assert [int(mib) > 90 for mib in run_python(FREE_AND_LOOK).split()] == [False, True]
