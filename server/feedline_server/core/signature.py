# SHIM
from feedline_server.core.nesting import Signature as Signature
