"""Opens a set of pipelines, which may refer to each other, and may have to wait for their caches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from feedline import FeedlineError
from feedline._protocol.arguments import unknown
from feedline_server.cache.fill import CacheFill, UnfilledError
from feedline_server.cache.reading import CacheReader
from feedline_server.core.definition import describe
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.selection import single_name
from feedline_server.kernels.interface import Kernel
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.compiler import compile_pipeline
from feedline_server.pipelines.consistency import ConsistencyCheck
from feedline_server.pipelines.held_out import training_pipelines, with_classes_from, without_classes_from
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.shares import check_sampling
from feedline_server.pipelines.side_fields import has_numbers_beside, offer, with_asked_fields
from feedline_server.pipelines.split_history import SplitHistory
from feedline_server.pipelines.split_overlap import PipelineSplit, data_of, refuse_overlap
from feedline_server.sources.base import open_source
from feedline_server.sources.context import Context, CurrentPipeline
from feedline_server.sources.live_dataset import LiveDataset
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.reader import Reader
from feedline_server.sources.side_fields.asking import refuse_other_numbers
from feedline_server.steps.batch.base import device_model
from feedline_server.steps.code import CodeStep
from feedline_server.steps.state import Fitted
from feedline_server.user_code.functions import UserFunctions


class _LocatedError(PipelineError):
    """An error whose message already names its pipeline."""


class Catalog:
    """A set of pipelines, and those of them that are open.

    Opening a pipeline never fills a cache. It stops at the first cache that is not full, and is done again once that
    has been filled. One thread at a time opens pipelines, and any thread may look at the results.
    """

    def __init__(self, definitions: Mapping[str, Pipeline], context: Context, kernel: Kernel) -> None:
        self.definitions = definitions
        self.pipelines: dict[str, CompiledPipeline] = {}
        """The pipelines that can be served. One that awaits a cache has only the samples that are cached so far."""
        self.awaited: dict[str, CacheFill] = {}
        self.kernel, self.device = kernel, context.settings.device
        functions = UserFunctions(
            (part.function, name)
            for name, each in definitions.items()
            for part in (*each.source.parts(), *each.steps, *each.batch_steps)
            if hasattr(part, "function")
        )
        self._training = training_pipelines(definitions)
        held_out = [(definitions[each.name].source, definitions[name].source) for name, each in self._training.items()]
        shared = replace(context.shared, functions=functions, held_out=held_out)
        self._context = replace(context, shared=shared, classes_of=self._classes_of)
        self._opening: list[str] = []
        self._consistency = ConsistencyCheck(definitions, self._training)
        self._splits: dict[str, PipelineSplit] = {}
        self._split_history = SplitHistory(context.settings.cache_dir)

    def open(self, name: str) -> None:
        """Opens a pipeline as far as its caches allow."""
        try:
            fill = self._open(name).reader.unfilled
        except UnfilledError as unfilled:
            fill = unfilled.fill
        except _LocatedError as error:
            raise PipelineError(str(error)) from None
        if fill is None:
            self.awaited.pop(name, None)
        else:
            self.awaited[name] = fill

    def is_whole(self, name: str) -> bool:
        return name in self.pipelines and name not in self.awaited

    def caches_of(self, name: str) -> Sequence[CacheReader]:
        """Returns the caches that a pipeline has opened."""
        return self._context.shared.caches.used.get(name, [])

    def rebuilt(self, name: str) -> Sequence[str]:
        """Returns the indexes and listings that were made for a pipeline, each with the reason."""
        return self._context.shared.rebuilt.get(name, [])

    def work_done(self) -> int:
        return self._context.shared.caches.work_done()

    def compile(self, name: str, definition: Pipeline, reader: Reader) -> CompiledPipeline:
        training = self._training.get(name)
        return compile_pipeline(definition, reader, self._context_of(name), self.kernel, self._fitted_in, training)

    def has_recordings(self, name: str) -> bool:
        parts = self.definitions[name].source.parts() if name in self.definitions else ()
        return any(isinstance(part, AudioFolder | VideoFolder) for part in parts)

    def as_released(self, release: str) -> "Catalog":
        """Returns the same definitions, none of them open, with videos and sounds as an earlier release had them."""
        settings, shared = replace(self._context.settings, release=release), self._context.shared
        shared = replace(shared, readers=[], caches=shared.caches.without_caches(), rebuilt={})
        return Catalog(self.definitions, replace(self._context, settings=settings, shared=shared), self.kernel)

    def close(self) -> None:
        self._context.shared.caches.close()
        self._context.shared.isolation.pool.close()

    def _context_of(self, name: str) -> Context:
        own = self.definitions[name]
        names = ("label", "labels") if own.labels is None else tuple(filter(None, [single_name(own.labels)]))
        current = CurrentPipeline(name, names, own.max_bad_fraction, own.on_error == "fail", bool(own.shuffle))
        return replace(self._context, pipeline=current)

    def _digest(self, name: str, definition: Pipeline) -> str:
        """Digests all that decides the output of a pipeline whose fields are not known yet."""
        context = self._context_of(name)
        steps = [[step.recipe(context) for step in each] for each in (definition.steps, definition.batch_steps)]
        fields = describe([definition.features, definition.labels, [*(definition.fields or {}).items()]])
        device = device_model(definition.batch_steps, self.device) if definition.batch_steps else None
        return digest_of_value([steps, fields, *self.kernel.pixel_version, device])

    def _fitted_in(self, name: str) -> Fitted:
        return self._other(name, "fit_from").fitted

    def _classes_of(self, name: str) -> Sequence[str] | None:
        return self._other(name, "classes_from").sample_info.classes

    def _source_classes_of(self, name: str) -> Sequence[str] | None:
        return self._other(name, "classes_from").source_classes

    def _other(self, name: str, option: str) -> CompiledPipeline:
        if name not in self.definitions:
            raise PipelineError(f"{option}: {unknown('pipeline', name, self.definitions)}")
        return self._open(name)

    def _open(self, name: str) -> CompiledPipeline:
        if name in self._opening:
            circle = " → ".join([*self._opening, name])
            raise PipelineError(f"these pipelines depend on each other in a circle: {circle}")
        if name in self.pipelines and self.pipelines[name].reader.unfilled is None:
            return self.pipelines[name]
        self._opening.append(name)
        try:
            pipeline = self._open_anew(name, self.definitions[name])
            for other in self.pipelines.values() if pipeline.reader.unfilled is None else ():
                if other.reader.unfilled is None:
                    self._consistency.refuse(other, pipeline)
        except _LocatedError:
            raise
        except (FeedlineError, OSError) as error:
            raise _LocatedError(f"{name}: {error}") from None
        finally:
            self._opening.pop()
        self.pipelines[name] = pipeline
        return pipeline

    def _open_anew(self, name: str, definition: Pipeline) -> CompiledPipeline:
        check_sampling(definition)
        context = replace(self._context_of(name), classes_of=self._source_classes_of)
        source = without_classes_from(definition.source, name)
        if source is definition.source and self._takes_classes(name):
            training = self._training[name]
            source = with_classes_from(source, training.name, context.pipeline.label_names, context)
            self._training[name] = replace(training, gives_classes=source is not definition.source)
        if source is not definition.source:
            definition = replace(definition, source=source)
        definition, reader = with_asked_fields(definition, opened := open_source(source, context), context)
        if source.classes_from is not None and has_numbers_beside(opened, reader):
            theirs = self._other(source.classes_from, "classes_from").definition.source
            refuse_other_numbers(open_source(theirs, context), context)
        self._check_split(name, definition, reader, context)
        try:
            return self.compile(name, definition, reader)
        except UnknownFieldError as error:
            if not isinstance(definition.source, OnRequest):
                raise UnknownFieldError(f"{error}{offer(reader, context)}") from None
            # Its fields are whatever trainers send, so it can only be checked against each request.
            bare = self.compile(name, Pipeline(definition.source), reader)
            info = replace(bare.info, features=None, output_fingerprint=self._digest(name, definition))
            notes = [f"its fields come from the items, since {error}"]
            return replace(bare, definition=definition, info=info, notes=notes)

    def _check_split(self, name: str, definition: Pipeline, reader: Reader, context: Context) -> None:
        is_split = any(each.split for each in self.definitions.values()) and not context.settings.release
        if not is_split or name in self._splits or reader.unfilled or reader.live or not len(reader):
            return
        training = self._training[name].name if name in self._training else None
        split = PipelineSplit(name, definition, list(data_of(definition.source, context)), training)
        for other in self._splits.values():
            refuse_overlap(other, split)
        self._split_history.check(split, reader, context)
        self._splits[name] = split

    def _takes_classes(self, name: str) -> bool:
        """Returns whether a held-out source must be given its training pipeline's classes.

        Equal sources have the same classes already, unless code makes the label, and so go on sharing their reader.
        """
        if (training := self._training.get(name)) is None:
            return False
        definition, theirs = self.definitions[name], self.definitions[training.name]
        source, is_equal = definition.source, definition.source == theirs.source
        is_set = (source.classes, source.classes_from) != (None, None)
        if is_set or definition.labels == () or isinstance(source, OnRequest | LiveDataset):
            return False
        if is_equal and not any(isinstance(step, CodeStep) for step in definition.steps):
            return False
        opened = self._open(training.name)
        return bool(opened.source_classes) and not (is_equal and any(f.classes for f in opened.source_schema.values()))
