"""The HTTP side of the server: metrics, probes and status."""
