# SHIM
from feedline_server.steps.base import AnyStep as AnyStep
