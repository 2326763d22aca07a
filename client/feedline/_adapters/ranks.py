# SHIM
from feedline._adapters.passes import Ranks as Ranks
