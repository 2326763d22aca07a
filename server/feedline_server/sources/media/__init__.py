"""Videos and sounds, which PyAV decodes once into the cache."""
