"""Reloading: each reading of the pipelines' definitions is an edition, and a call stays with the one it began on."""
