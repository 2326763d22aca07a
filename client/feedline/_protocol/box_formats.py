# SHIM
from feedline._protocol.schema import BoxFormat as BoxFormat
from feedline._protocol.schema import from_corners as from_corners
from feedline._protocol.schema import to_corners as to_corners
