# SHIM
from feedline_server.sources.cached_source import MadeReader as MadeReader
