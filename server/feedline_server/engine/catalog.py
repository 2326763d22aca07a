"""Opens a set of pipelines, which may refer to each other."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from feedline import FeedlineError
from feedline._arguments import unknown
from feedline_server.engine.compiled import CompiledPipeline
from feedline_server.engine.compiler import compile_pipeline
from feedline_server.errors import PipelineError, UnknownFieldError
from feedline_server.kernels import Kernel
from feedline_server.pipeline import Pipeline
from feedline_server.progress import Progress
from feedline_server.sources import Context, OnRequest, Reader
from feedline_server.sources.views import open_source
from feedline_server.steps.draft import Fitted

_log = logging.getLogger("feedline")


class _LocatedError(PipelineError):
    """Already says which pipeline it is about."""


class Catalog:
    """`folder` is what relative paths start from."""

    def __init__(
        self, definitions: Mapping[str, Pipeline], folder: Path, cache_dir: Path, kernel: Kernel, progress: Progress
    ) -> None:
        self._definitions = definitions
        self._kernel = kernel
        self._context = Context(folder, cache_dir, progress, self._classes_of)
        self._opened: dict[str, CompiledPipeline] = {}
        self._opening: list[str] = []
        try:
            self.pipelines = {name: self._open(name) for name in definitions}
        except _LocatedError as error:
            raise PipelineError(str(error)) from None
        for one, other in combinations(self.pipelines.values(), 2):
            _warn_of_disagreement(one, other)

    def compile(self, name: str, definition: Pipeline, reader: Reader) -> CompiledPipeline:
        def fitted_in(other: str) -> Fitted:
            return self._other(other, "fit_from").fitted

        return compile_pipeline(name, definition, reader, self._context, self._kernel, fitted_in)

    def _classes_of(self, name: str) -> Sequence[str] | None:
        return self._other(name, "classes_from").info.classes

    def _other(self, name: str, option: str) -> CompiledPipeline:
        if name not in self._definitions:
            raise PipelineError(f"{option}: {unknown('pipeline', name, self._definitions)}")
        return self._open(name)

    def _open(self, name: str) -> CompiledPipeline:
        if name in self._opening:
            circle = " → ".join([*self._opening, name])
            raise PipelineError(f"these pipelines depend on each other in a circle: {circle}")
        if name not in self._opened:
            self._opening.append(name)
            try:
                self._opened[name] = self._open_anew(name, self._definitions[name])
            except _LocatedError:
                raise
            except (FeedlineError, OSError) as error:
                raise _LocatedError(f"{name}: {error}") from None
            finally:
                self._opening.pop()
        return self._opened[name]

    def _open_anew(self, name: str, definition: Pipeline) -> CompiledPipeline:
        reader = open_source(definition.source, self._context)
        try:
            return self.compile(name, definition, reader)
        except UnknownFieldError as error:
            if not isinstance(definition.source, OnRequest):
                raise
            # Its fields are whatever trainers send, so it can only be checked against each request.
            bare = self.compile(name, Pipeline(definition.source), reader)
            info = replace(bare.info, features=None, output_fingerprint="")
            return replace(bare, definition=definition, info=info, notes=[f"items must be dicts, since {error}"])


def _warn_of_disagreement(one: CompiledPipeline, other: CompiledPipeline) -> None:
    pair = f'The pipelines "{one.name}" and "{other.name}"'
    for step, fitted in one.fitted.items():
        theirs = other.fitted.get(step, {})
        if step == "stack":
            for role in fitted.keys() & theirs.keys():
                if fitted[role]["selection"] == theirs[role]["selection"] and fitted[role] != theirs[role]:
                    _log.warning(
                        "%s stack different columns as %s, or in another order. List them by name.", pair, role
                    )
            continue
        if differing := [name for name in fitted if theirs.get(name, fitted[name]) != fitted[name]]:
            _log.warning('%s fit %s for "%s" apart. For one model, set `fit_from` in one.', pair, step, differing[0])
    if one.info.classes and other.info.classes and one.info.classes != other.info.classes:
        numbers = {name: number for number, name in enumerate(one.info.classes)}
        if moved := [name for number, name in enumerate(other.info.classes) if numbers.get(name, number) != number]:
            _log.warning('%s give the class "%s" different labels. For one model, set `classes_from`.', pair, moved[0])
    split, other_split = one.definition.split, other.definition.split
    differ = split and other_split and (split.parts, split.by) != (other_split.parts, other_split.by)
    if differ and one.definition.source == other.definition.source:
        _log.warning("%s split one source with different `parts` or `by`, so they can share samples.", pair)
