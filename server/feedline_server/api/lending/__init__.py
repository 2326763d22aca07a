"""Lends batches to trainers on this machine in shared memory, so that gRPC carries only their descriptions."""
