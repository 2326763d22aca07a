# SHIM
from feedline._protocol.errors import ERROR_TRAILER as ERROR_TRAILER
from feedline._protocol.errors import ERRORS as ERRORS
from feedline._protocol.errors import OUTAGE_TRAILER as OUTAGE_TRAILER
from feedline._protocol.errors import final_error as final_error
from feedline._protocol.errors import is_outage as is_outage
