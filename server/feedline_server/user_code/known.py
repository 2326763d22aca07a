# SHIM
from feedline_server.user_code.functions import Functions as Functions
from feedline_server.user_code.functions import is_same as is_same
