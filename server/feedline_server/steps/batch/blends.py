# SHIM
from feedline_server.steps.batch.mixing import Blend as Blend
from feedline_server.steps.batch.mixing import Patch as Patch
from feedline_server.steps.batch.mixing import partners_of as partners_of
