"""What a server computes on: the CPU, or some GPUs."""
