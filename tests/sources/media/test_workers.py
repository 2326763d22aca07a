"""Decoders that crash or hang, in real workers."""

import ctypes
import time
from contextlib import closing

import pytest

from feedline_server.core.errors import BadSampleError, OutageError
from feedline_server.sources.media.workers import Decoders, in_storage, tick
from feedline_server.user_code.isolation import Isolation
from tests.sources.media.videos import context_in

pytestmark = pytest.mark.heavy


def decode(item):
    if item == "crash":
        ctypes.string_at(0)
    if item == "damaged":
        raise BadSampleError("corrupt", "it is damaged")
    if item == "storage":
        with in_storage():
            time.sleep(600)
    for _ in range({"slow": 12, "hang": 3000}.get(item, 0)):
        time.sleep(0.2)
        if item == "slow":
            tick()
    return item.upper()


@pytest.fixture
def decoders(tmp_path):
    with closing((isolation := Isolation(timeout=1)).pool):
        yield Decoders(context_in(tmp_path, isolation))


def test_a_crash_or_a_hang_costs_one_item(decoders):
    items = ["a", "crash", "damaged", "hang", "slow"]
    with decoders.map(decode, items, items.__getitem__) as (first, crash, damaged, hang, slow):
        assert (first, slow) == ("A", "SLOW")
        assert [each.reason for each in (crash, damaged, hang)] == ["failed", "corrupt", "failed"]
        assert "Segmentation fault" in crash.cause
        assert "did not return" in hang.cause


def test_storage_that_hangs_makes_no_bad_sample(decoders):
    with pytest.raises(OutageError, match=r"'a\.mp4'"), decoders.map(decode, ["storage"], lambda _: "a.mp4"):
        pass
