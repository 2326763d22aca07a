# SHIM
from feedline_server.sources.base import open_source as open_source
