# SHIM
from feedline._protocol.wire import MAX_UPLOAD_BYTES as MAX_UPLOAD_BYTES
