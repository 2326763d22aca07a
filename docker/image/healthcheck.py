"""Exits with 0 if the server in this container is ready, and otherwise with 1 and the reason."""

import os
import sys
from http.client import HTTPConnection, HTTPException

port = int(os.environ.get("FEEDLINE_HTTP_PORT") or 9051)
connection = HTTPConnection("127.0.0.1", port, timeout=8)
try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except (OSError, HTTPException) as error:
    sys.exit(f"No answer on port {port}: {error}")
if status != 200:
    sys.exit(f"Not ready: /readyz answered {status}")
