# SHIM
from feedline_server.cache.entries import MANIFEST as MANIFEST
from feedline_server.cache.entries import Entry as Entry
from feedline_server.cache.entries import UnusableError as UnusableError
from feedline_server.cache.entries import parse as parse
