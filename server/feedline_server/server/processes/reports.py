# SHIM
from feedline_server.api.reports import MOST_TRAINERS as MOST_TRAINERS
from feedline_server.api.reports import ProcessReport, SeenTrainers
from feedline_server.api.reports import count_active as count_active
from feedline_server.api.reports import merged as merged
from feedline_server.api.reports import merged_status as merged_status

Report = ProcessReport  # SHIM
Trainers = SeenTrainers  # SHIM
