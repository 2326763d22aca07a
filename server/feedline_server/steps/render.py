# SHIM
from feedline_server.steps.stages.decoding import sizes_differ

uneven = sizes_differ
