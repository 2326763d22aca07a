# SHIM
from feedline_server.storage.reader import PrefetchBuffer

Held = PrefetchBuffer
