# SHIM
from feedline_server.cache.reading import Fills as Fills
