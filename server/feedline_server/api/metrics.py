# SHIM
from feedline_server.engine.metrics import Metrics as Metrics
from feedline_server.engine.metrics import PipelineMetrics as PipelineMetrics
