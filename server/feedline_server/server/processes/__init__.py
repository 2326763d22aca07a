"""Several processes behind one port, since the Python of one fills at about four cores of decoding."""
