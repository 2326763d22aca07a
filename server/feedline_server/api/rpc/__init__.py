"""The gRPC side of the server. Start at `service.py`, which answers calls, and `delivery.py`, which sends batches."""
