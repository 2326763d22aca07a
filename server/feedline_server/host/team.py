# SHIM
from feedline_server.host.limits import THREADS_PER_PROCESS as THREADS_PER_PROCESS
from feedline_server.host.limits import ProcessPlan

Team = ProcessPlan  # SHIM
