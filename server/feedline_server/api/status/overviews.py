# SHIM
from feedline_server.api.status.http import OverviewCache as Overviews  # noqa: F401
from feedline_server.api.status.monitor import TrainerWaitCollector as WaitSeries  # noqa: F401
