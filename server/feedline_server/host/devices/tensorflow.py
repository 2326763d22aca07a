# SHIM
from feedline_server.host.tensorflow import confine as confine
