"""Define pipelines and serve them.

pipelines = {"train": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomResizedCrop(224), fs.RandomFlip()])}
with fs.serve(pipelines) as server:
    print(server.target)
"""

from feedline_server.errors import PipelineError
from feedline_server.pipeline import Pipeline
from feedline_server.server import Server, serve
from feedline_server.sources import ImageFolder
from feedline_server.steps import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize

__all__ = [
    "CenterCrop",
    "ImageFolder",
    "Pipeline",
    "PipelineError",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "Server",
    "serve",
]
