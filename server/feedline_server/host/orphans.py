# SHIM
from feedline_server.host.children import die_with as die_with
