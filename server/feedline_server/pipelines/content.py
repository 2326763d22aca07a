# SHIM
from feedline_server.pipelines.info import has_output as has_output
