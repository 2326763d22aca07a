# SHIM
from feedline._protocol.batch import blank_of as blank_of
from feedline._protocol.batch import concatenate_padded as concatenate_padded
from feedline._protocol.batch import padded as padded
