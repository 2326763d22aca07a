"""The source for datasets that were downloaded from Hugging Face or saved by its `datasets` package."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import numpy as np

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, few
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.classes import given_classes
from feedline_server.sources.columnar.source import ColumnarSource
from feedline_server.sources.context import Context
from feedline_server.sources.folders.listing import IgnoredFiles
from feedline_server.sources.folders.splits import words_of
from feedline_server.sources.hub.features import Features, features_in_file
from feedline_server.sources.hub.layout import (
    Configuration,
    missing_shards,
    named_configurations,
    series_of,
    stated_configurations,
    table_format,
)
from feedline_server.sources.hub.reader import ClassReader, with_files
from feedline_server.sources.reader import Reader
from feedline_server.sources.scanning import scan
from feedline_server.sources.tabular.finding import files_under
from feedline_server.sources.tabular.settings import DtypeNames, FieldSettings
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Locations, ObjectPath, Place
from feedline_server.storage.paths import is_folder


class HubSplit(NamedTuple):
    table: FileSource
    """The source that reads the split's files."""
    features: Features


@definition
class HuggingFace(Source, name="huggingface"):
    """Serves one split of a Hugging Face dataset: a downloaded repository, or a folder that `save_to_disk` has written.

    `path` may also be one of its files, a pattern or a list of files. An `Image` column is an image, an `Audio` column
    is ready for `decode_audio`, and a `ClassLabel` column has its class names. If that is the only one, it is the label
    whatever its name. A label of -1 is a missing one, unless `classes` is `[]`.

    Attributes:
        config: The configuration, if there are several and the default one is not wanted.
        split: The split, if there are several.
        dtypes, defaults: As for `parquet`.
    """

    depends_on_label: ClassVar[bool] = True

    path: Locations
    _: KW_ONLY
    config: str | None = None
    split: str | None = None
    dtypes: DtypeNames | None = None
    defaults: Mapping[str, Any] | None = None

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        return FieldSettings(self.dtypes or {}, {}, typed=True, sparse=False).dtype_of(name)

    def open(self, context: Context) -> Reader:
        table, features = self.find(context)
        stored = open_source(table, self._with_tables(context))
        assert stored.root is not None
        reader = with_files(stored, features, stored.root, context)
        stated = {} if self.classes == () else features.classes
        classes = {name: names for name, names in stated.items() if name in reader.schema}
        asked = [name.removeprefix(self.prefix) for name in context.pipeline.label_names]
        singles = [name for name in classes if not reader.schema[name].shape]
        stand_in = singles[0] if len(singles) == 1 and "label" not in (*reader.schema, *reader.aliases) else None
        label = stand_in or "label" if asked[:1] == ["label"] else next(iter(asked), None)

        reader = ClassReader(reader, classes, self._served_classes(label, classes, context))
        if stand_in:
            reader.aliases = {**reader.aliases, "label": stand_in}
        if label in classes:
            numbering = [] if reader.schema[label].classes == classes[label] else [reader.schema[label].classes]
            if stored.schema[label].is_text:
                numbering = [reader.schema[label].classes]
            reader.fingerprint = {**reader.fingerprint, "labels": _labels_digest(stored, label, numbering, context)}
        others = [name for name in reader.schema if name != label]
        if len(others) == 1 and others[0] in (*features.images, *features.sounds):
            reader.main_field = others[0]
        reader.notes = [*reader.notes, *missing_shards(name for name, _ in stored.files)]
        if label == "label" and label not in reader.schema and len(singles) > 1:
            reader.notes.append(f"for labels, choose one of {few(singles)} with --labels or `labels:`")
        return reader

    def find(self, context: Context) -> HubSplit:
        """Finds the split's files and features."""
        given = [self.path] if isinstance(self.path, str | os.PathLike | ObjectPath) else self.path
        if not (paths := [context.resolve(path).absolute() for path in given]):
            raise PipelineError("path: the list is empty; name at least one file")
        root, *others = paths
        if others and (self.config, self.split) != (None, None):
            raise PipelineError("`config` and `split` choose files from a folder, so they go with no list under `path`")
        files, features = paths, None
        if not others:
            configuration = self._configuration(root)
            split = self._split(root, configuration)
            files, features = configuration.splits[split], configuration.features(split)
        if (format := table_format(files[0])) is None:
            raise PipelineError(f"{files[0]}: this is no Parquet, Arrow, JSON, CSV, text or tar file")
        if features is None and issubclass(format, ColumnarSource):
            features = _common_features(format, files)
        path = root if not others and _has_only(root, files, format) else list(files)
        return HubSplit(format(path, dtypes=self.dtypes, defaults=self.defaults), features or Features())

    def _configuration(self, root: Place) -> Configuration:
        if not (found := stated_configurations(root)):
            found = named_configurations(root) if not root.is_file() else {"": Configuration(lambda: {"train": [root]})}
        if self.config is not None:
            if self.config not in found:
                raise PipelineError(f"{root}: config: {unknown('configuration', self.config, found)}")
            return found[self.config]
        if default := next((each for each in found.values() if each.is_default), None):
            return default
        if len(present := [name for name, each in found.items() if each.splits]) > 1:
            raise PipelineError(
                f"{root}: it has several configurations. Choose one under `config:`: {few(present, 20)}"
            )
        return found[next(iter(present or found))]

    def _split(self, root: Place, configuration: Configuration) -> str:
        if not (splits := configuration.splits):
            of = "" if self.config is None else f' of "{self.config}"'
            raise PipelineError(
                f"{root}: there are no tables{of} here. Download them; or, for a folder of images, sounds or videos, "
                "use a source such as `image_folder`"
            )
        if self.split is None and len(splits) > 1:
            raise PipelineError(f"{root}: it has several splits. Choose one under the source's `split:`: {few(splits)}")
        if self.split is not None and self.split not in splits:
            raise PipelineError(f"{root}: split: {unknown('split', self.split, splits)}")
        return self.split or next(iter(splits))

    def _served_classes(
        self, label: str | None, classes: Mapping[str, Sequence[str]], context: Context
    ) -> dict[str, Sequence[str]]:
        """Returns the label's classes, if the source's options set others than the dataset does."""
        known = self.classes if self.classes_from is None else context.classes_of(self.classes_from)
        if label is None or label not in classes or not known or tuple(known) == classes[label]:
            return {}
        return {label: given_classes(classes[label], self.classes, self.classes_from, context, self.path) or ()}

    def _with_tables(self, context: Context) -> Context:
        """Shows the tables of the training and the held-out splits to each other, so that they agree on types."""
        own = dataclasses.replace(self, classes=None, classes_from=None)

        def is_own(source: Source) -> bool:
            return (
                isinstance(source, HuggingFace) and dataclasses.replace(source, classes=None, classes_from=None) == own
            )

        training = [pair[0] for pair in context.shared.held_out if any(map(is_own, pair))][:1]
        pairs = []
        for pair in (pair for pair in context.shared.held_out if pair[0] in training):
            with contextlib.suppress(PipelineError):  # It is reported when its own pipeline is opened.
                one, other = (each.find(context).table if isinstance(each, HuggingFace) else each for each in pair)
                pairs.append((one, other))
        return dataclasses.replace(context, shared=dataclasses.replace(context.shared, held_out=pairs))


def _labels_digest(table: Reader, label: str, numbering: Sequence[object], context: Context) -> str:
    """Returns the digest of the labels in a plain table of these files, so that a state of one fits the other."""
    gaps = None
    if (field := table.schema[label]).dtype.kind == "f" and field.is_scalar and (field.missing or field.whole):
        nulls = good = 0
        for samples in scan(table, [label], context.progress, "Looking for empty labels"):
            values = samples.fields[label][samples.good()]
            nulls, good = nulls + int(np.isnan(values).sum()), good + len(values)
        gaps = digest_of_value([None, {label: nulls}, [label]])
        if nulls == good:  # It is served without labels.
            return gaps
    return digest_of_value([gaps, [label], numbering])


def _common_features(format: type[ColumnarSource], files: Sequence[Place]) -> Features | None:
    """Returns the features in some files. Shards were written together, so one of them speaks for the others."""
    first, *others = (next(series) for _, series in groupby(files, series_of))
    if (features := features_in_file(format, first)) is None:
        return None
    for other in others:
        theirs = (features_in_file(format, other) or features).classes
        if odd := [name for name, names in features.classes.items() if theirs.get(name, names) != names]:
            raise PipelineError(
                f'{first} and {other} have different classes in "{odd[0]}", so its numbers would be confused. Give '
                "each file a source of its own in a `mix`"
            )
    return features


def _has_only(root: Place, files: Sequence[Place], format: type[FileSource]) -> bool:
    """Returns whether a folder has just these shards. They then get the names that a plain table of it gives them."""
    if not is_folder(root) or len({tuple(words_of(file.name)) for file in files}) > 1:
        return False
    found = files_under(root, format.recognizes, IgnoredFiles())[1]
    return {*map(str, found.values())} == {*map(str, files)}
