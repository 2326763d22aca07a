import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.header import read_header
from feedline_server.kernels.loading import load_kernel, painter_for
from feedline_server.kernels.masks import mask_memory
from tests.kernels.pictures import encode, jpeg, photo, render


def queue_up(budget, size, granted):
    """A thread whose claim is, by the time this returns, waiting."""

    def claim():
        with budget.claim(size):
            granted.append(size)

    ahead = len(budget._waiting)
    thread = threading.Thread(target=claim)
    thread.start()
    while len(budget._waiting) == ahead:
        assert thread.is_alive(), "the claim did not wait"
        time.sleep(0.001)
    return thread


def test_claims_wait_their_turn_and_one_above_the_limit_runs_alone():
    budget, granted = MemoryBudget(100, exempt=0), []
    with budget.claim(60), budget.claim(30):
        threads = [queue_up(budget, 500, granted), queue_up(budget, 5, granted)]
        assert granted == []
    for thread in threads:
        thread.join()
    assert granted == [500, 5]


def test_small_claims_pass_a_full_budget():
    budget, granted = MemoryBudget(100, exempt=10), []
    with budget.claim(100):
        thread = queue_up(budget, 11, granted)
        with budget.claim(10):
            granted.append(10)
    thread.join()
    assert granted == [10, 11]


def test_a_failure_gives_its_claim_back():
    budget = MemoryBudget(100, exempt=0)
    with pytest.raises(KeyError), budget.claim(100):
        raise KeyError
    assert budget._held == 0


@pytest.mark.parametrize("file", [jpeg(50, 60), encode(photo(50, 60), "PNG")], ids=["JPEG", "PNG"])
@pytest.mark.parametrize("name", ["native", "reference"])
def test_cpu_kernels_claim_at_least_the_decoded_picture(name, file, monkeypatch, request):
    kernel, claims = request.getfixturevalue(name), []

    @contextmanager
    def claim(size):
        claims.append(size)
        yield

    monkeypatch.setattr(kernel.budget, "claim", claim)
    render(kernel, file)
    assert max(claims) >= 50 * 60 * 3


def test_each_kernel_has_a_budget_of_its_own_which_its_painter_shares():
    small, large = load_kernel(budget=MemoryBudget(100)), load_kernel(budget=MemoryBudget(200))
    assert (small.budget.limit, large.budget.limit) == (100, 200)
    assert painter_for(small).budget is small.budget


def test_a_server_claims_the_memory_of_a_mask(serve, monkeypatch):
    claim, claims = MemoryBudget.claim, []
    monkeypatch.setattr(MemoryBudget, "claim", lambda budget, size: claims.append(size) or claim(budget, size))
    file = encode(np.eye(50, dtype=np.uint8), "PNG")
    serve(fs.Pipeline(fs.Rows([{"mask": file}]), [fs.Resize(8)], fields={"mask": {"kind": "mask"}})).peek()
    assert mask_memory(read_header(file)) in claims
