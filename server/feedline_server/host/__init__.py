"""This machine: its cores, memory, locks, child processes and devices."""
