"""The commands that need the server's code. The `feedline` command finds them through entry points."""

from feedline_server.commands.cache_command import cache
from feedline_server.commands.check_command import check
from feedline_server.commands.serve_command import serve
from feedline_server.commands.warm_command import warm

__all__ = ["cache", "check", "serve", "warm"]
