"""The client and its streams. Start at `client.py`; `read_ahead.py` makes the requests for a stream's batches."""
