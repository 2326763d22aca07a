# SHIM
from feedline_server.api.rpc.delivery import WriteTimeouts

Patience = WriteTimeouts
