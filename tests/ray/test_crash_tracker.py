"""Which input is blamed when processes end."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from feedline_server.cache.work import LaneLostError
from feedline_server.core.errors import PipelineError
from feedline_server.ray.cluster import ActorLostError
from feedline_server.ray.warming import CrashTracker


def test_an_input_that_was_only_in_flight_beside_the_culprit_is_not_blamed():
    crashes = CrashTracker(SimpleNamespace(what="a filter", name=["innocent", "culprit"].__getitem__))

    def lane(process, number, work):
        with crashes.counting(process, np.array([number])):
            work()
            raise ActorLostError("has died")

    with ThreadPoolExecutor(2) as pool:
        for process in "ab":
            together = threading.Barrier(2, timeout=30)
            lanes = [pool.submit(lane, process, number, together.wait) for number in (0, 1)]
            assert [type(each.exception()) for each in lanes] == [LaneLostError] * 2

        beside = []
        with pytest.raises(PipelineError, match=r"3 processes .* on 'culprit'"):
            lane("c", 1, lambda: beside.append(pool.submit(lane, "c", 0, lambda: None)))
        assert isinstance(beside[0].exception(), LaneLostError)
