"""Turns requests into batches: order, read, steps, batch."""
