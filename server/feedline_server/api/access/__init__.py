"""Who may call: bearer tokens and certificates, from files that may change while the server runs."""

from feedline_server.api.access.guard import Access, Guard
from feedline_server.api.access.tokens import EVERYTHING, OutOfScopeError, Scope, StrangerError

__all__ = ["EVERYTHING", "Access", "Guard", "OutOfScopeError", "Scope", "StrangerError"]
