"""Tells operators how the server is doing: the status page, its previews of samples, and the HTTP port."""
