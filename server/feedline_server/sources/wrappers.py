# SHIM
from feedline_server.sources.reader import Picked as Picked
from feedline_server.sources.reader import Renamed as Renamed
from feedline_server.sources.reader import Wrapper as Wrapper
from feedline_server.sources.reader import ids_in as ids_in
