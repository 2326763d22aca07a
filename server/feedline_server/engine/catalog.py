"""Opens a set of pipelines, which may refer to each other."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from feedline import FeedlineError
from feedline._arguments import unknown
from feedline_server.engine.compiled import CompiledPipeline
from feedline_server.errors import PipelineError
from feedline_server.kernels import Kernel
from feedline_server.pipeline import Pipeline
from feedline_server.progress import Progress
from feedline_server.sources import Context, Reader, Source


class _LocatedError(PipelineError):
    """Already says which pipeline it is about."""


def open_pipelines(
    definitions: Mapping[str, Pipeline], folder: Path, cache_dir: Path, kernel: Kernel, progress: Progress
) -> dict[str, CompiledPipeline]:
    """`folder` is what relative paths start from."""
    opened: dict[str, CompiledPipeline] = {}
    opening: list[str] = []
    readers: list[tuple[Source, Reader]] = []

    def reader_of(source: Source) -> Reader:
        """Pipelines with equal sources share one scan."""
        for other, reader in readers:
            if other == source:
                return reader
        readers.append((source, reader := source.open(Context(folder, cache_dir, progress, classes_of))))
        return reader

    def classes_of(name: str) -> Sequence[str]:
        if name not in definitions:
            raise PipelineError(f"classes_from: {unknown('pipeline', name, definitions)}")
        if (classes := compiled(name).info.classes) is None:
            raise PipelineError(f'classes_from: the pipeline "{name}" has no classes')
        return classes

    def compiled(name: str) -> CompiledPipeline:
        if name in opening:
            raise PipelineError(f"these pipelines depend on each other in a circle: {' → '.join([*opening, name])}")
        if name not in opened:
            opening.append(name)
            try:
                opened[name] = CompiledPipeline(name, definitions[name], reader_of(definitions[name].source), kernel)
            except _LocatedError:
                raise
            except (FeedlineError, OSError) as error:
                raise _LocatedError(f"{name}: {error}") from None
            opening.pop()
        return opened[name]

    try:
        return {name: compiled(name) for name in definitions}
    except _LocatedError as error:
        raise PipelineError(str(error)) from None
