# SHIM
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.state import Fitted as Fitted

Draft = PipelineBuilder
