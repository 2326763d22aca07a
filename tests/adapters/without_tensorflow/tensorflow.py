"""Hides TensorFlow from a process that has this folder on its path. Keras would import it on any backend."""

raise ModuleNotFoundError("No module named 'tensorflow'", name="tensorflow")
