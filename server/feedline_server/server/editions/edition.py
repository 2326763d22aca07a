# SHIM
from feedline_server.engine.pipeline_set import PipelineSet

Edition = PipelineSet  # SHIM
