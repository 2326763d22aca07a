# SHIM
from feedline_server.sources.live_dataset import LivePass as LivePass
