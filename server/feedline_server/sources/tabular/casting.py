# SHIM
from feedline_server.sources.tabular.chunks import NOT_A_TIME as NOT_A_TIME
