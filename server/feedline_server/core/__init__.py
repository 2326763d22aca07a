"""Samples and schemas, definitions, errors, keyed draws and orders. This package uses no files or threads."""
