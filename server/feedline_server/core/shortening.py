# SHIM
from feedline_server.core.errors import elided as elided
from feedline_server.core.errors import few as few
from feedline_server.core.errors import quoted as quoted
