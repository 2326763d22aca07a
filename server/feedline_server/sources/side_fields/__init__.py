"""The side fields of a folder: each file's name, and what tables or small files beside it say about it.

A reader has only those that a pipeline asks for, so they change nothing for any other pipeline.
"""
