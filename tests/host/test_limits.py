"""The budgets that follow from a server's memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline_server.host.limits import Limits, LimitSettings, ProcessPlan
from feedline_server.host.machine import granted_memory


@given(st.integers(1, 4), st.integers(4200, 10**6), st.integers(0, 10**5))
def test_the_budgets_fit_into_the_memory(processes, memory, shared_cache):
    limits = Limits.of(ProcessPlan(4 * processes, processes), LimitSettings(memory=memory), shared_cache)
    batches = max(limits.batch_bytes, 2 * limits.batch_memory)
    work = batches + 7 * limits.upload_bytes + limits.read_memory + limits.decode_memory + limits.shared_memory
    assert processes * (work + limits.held_memory + limits.worker_memory + (512 << 20)) < memory << 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": 500}, "needs [0-9,]+ MiB"),
        ({"memory": 1500, "max_batch": 1024}, "--memory has room for"),
        ({"memory": 10**5, "max_upload": 257}, "the protocol allows 256"),
        ({"drain_seconds": float("nan")}, "drain_seconds"),
    ],
)
def test_limits_that_cannot_hold_are_refused(tmp_path, settings, message):
    with pytest.raises(feedline.InvalidRequestError, match=message):
        fs.serve(tmp_path, threads=2, **settings)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 1 << 28}),
        ("0::/pod/box", {"pod/memory.max": 1 << 28, "pod/box/memory.max": "max"}),
        ("2:memory:/x\n1:cpu:/", {"memory/memory.limit_in_bytes": 2**63, "memory/x/memory.limit_in_bytes": 1 << 28}),
    ],
)
def test_a_containers_limit_is_what_is_granted(tmp_path, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert granted_memory(tmp_path, tmp_path / "cgroup") == 1 << 28
