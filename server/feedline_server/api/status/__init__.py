"""Tells operators how the server is doing: the status, the previews of samples, and the HTTP port that serves them."""
