"""Several processes behind one port, since the transport of one fills at about 13 cores of decoding."""
