"""Sources give numbered samples. A line in `feedline_server/__init__.py` registers a source under its `type`."""
