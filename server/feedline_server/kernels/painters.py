# SHIM
from feedline_server.kernels.loading import painter_for as painter_for
