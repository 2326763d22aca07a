"""Videos and sounds, which PyAV decodes in worker processes when they are asked for."""
