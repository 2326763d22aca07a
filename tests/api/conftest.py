import pytest


@pytest.fixture
def quick_clocks(monkeypatch):
    """Servers look at their access files, and bring their status and previews up to date, many times a second."""
    monkeypatch.setattr("feedline_server.api.access._POLL_SECONDS", 0.03)
    monkeypatch.setattr("feedline_server.server.monitor.TICK_SECONDS", 0.1)
    monkeypatch.setattr("feedline_server.api.status.previews._LEAST_REST_SECONDS", 0.0)
