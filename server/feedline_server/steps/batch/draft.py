# SHIM
from feedline_server.steps.batch.base import BatchBuilder

BatchDraft = BatchBuilder
