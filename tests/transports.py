"""Puts tests of small batches through shared memory too, which only large arrays take by themselves."""

import itertools
from contextlib import nullcontext

import pytest

from feedline._transport import mailbox
from feedline._transport.route import Route


@pytest.fixture
def both_transports(monkeypatch):
    """Calls take turns between shared memory and gRPC, so a test that compares batches compares the transports too."""
    turns, borrower = itertools.cycle([True, False]), Route.borrower
    monkeypatch.setattr(mailbox, "LEAST_BYTES", 1)
    monkeypatch.setattr(
        Route, "borrower", lambda route: borrower(route) if next(turns) else nullcontext(mailbox.Borrower())
    )
