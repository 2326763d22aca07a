# SHIM
from feedline._protocol.rpc import claim_process as claim_process
from feedline._protocol.rpc import is_forked as is_forked
