"""The client, its streams and their read-ahead."""
