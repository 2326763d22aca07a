"""Shows pipelines, samples, logs and progress in a terminal."""
