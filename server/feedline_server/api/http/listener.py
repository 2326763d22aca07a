# SHIM
from feedline_server.api.status.http import HttpListener as HttpListener
from feedline_server.api.status.http import StatusViews as Views  # noqa: F401
