"""Turns a request into batches. Start at `job.py`, which makes them, and `scheduler.py`, which runs their slices."""
