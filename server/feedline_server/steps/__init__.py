"""The steps that change each sample or each batch. A line in feedline_server/__init__.py registers each.

A step adds itself to a `PipelineBuilder` (builder.py) at start-up. What then runs on the samples is in stages/.
"""
