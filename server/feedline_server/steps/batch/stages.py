# SHIM
from feedline_server.steps.batch.base import KEEP_ROWS as KEEP_ROWS
from feedline_server.steps.batch.base import BatchPlan
from feedline_server.steps.batch.base import BatchStage as BatchStage

BatchRoute = BatchPlan
