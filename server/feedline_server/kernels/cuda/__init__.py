"""Decodes JPEGs on NVIDIA GPUs, to the bytes of the native kernel. The device code is in server/native/device."""
