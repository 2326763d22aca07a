"""Reads the definitions of pipelines, infers them from data, and compiles them."""
