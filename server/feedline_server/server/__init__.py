"""Starts a server, reloads its pipelines and drains it, in one process or in several."""
