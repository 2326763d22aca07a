"""The commands that need the server's code. The `feedline` command finds them through entry points."""

from feedline_server.commands.check_command import check
from feedline_server.commands.serve_command import serve

__all__ = ["check", "serve"]
