"""How the server is doing, for the status page and `GetStatus`."""
