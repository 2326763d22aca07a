# SHIM
from feedline_server.pipelines.pipeline import Sampling as Sampling
