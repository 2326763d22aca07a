# SHIM
from feedline_server.steps.stages.geometry import Geometry as Geometry
