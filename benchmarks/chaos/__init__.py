"""Servers and trainers under seeded faults."""
