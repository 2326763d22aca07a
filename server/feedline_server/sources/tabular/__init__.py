"""What all sources share whose files hold many samples each.

A format subclasses `source.FileSource` and parses its files into `chunks`. `indexing` then surveys the chunks
(`leaves`, `profile`), chooses each field's type (`columns`), and has `writer` store the rows in the cache (`layout`),
from where `reader` serves them.

Importing Arrow takes time and memory, so the modules that define sources import it only when a source is opened.
"""
