"""A pipeline while its steps are added to it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from feedline_server.definition import Location
from feedline_server.errors import PipelineError, UnknownFieldError
from feedline_server.samples import Schema, Slice
from feedline_server.selection import Names, match
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.manifest import Manifest
from feedline_server.sources.scanning import scan
from feedline_server.sources.views import open_source
from feedline_server.steps.geometry import Move

Stage: TypeAlias = Callable[[Slice], None]
"""One or more steps, ready to run. Many threads call it at once, each with a slice of its own. It changes those of its
fields that the slice has, and may mark rows as bad."""

Fitted: TypeAlias = dict[str, dict[str, Any]]
"""What steps have learned from the data, by step and then by field."""


@dataclass
class Draft:
    source: Source
    reader: Reader
    context: Context
    schema: Schema
    """The fields as they are after the stages so far."""
    labels: Collection[str]
    fitted_in: Callable[[str], Fitted]
    """What another pipeline has fitted, by its name."""
    from_trainer: bool
    """Whether the samples are a request's, which nothing may be learned from."""
    stages: list[Stage] = field(default_factory=list)
    moves: list[tuple[Move, str]] = field(default_factory=list)
    """The geometric steps, with the purposes that key their draws. They all become one stage, at the end."""
    fitted: Fitted = field(default_factory=dict)
    related: list[str] = field(init=False)
    """The pipelines that this one takes classes or fitted steps from, and so feeds one model with."""
    _roots: dict[str, Location | None] = field(default_factory=dict)  # Of the pictures that are given as file names.

    def __post_init__(self) -> None:
        self.related = [part.classes_from for part in self.source.parts() if part.classes_from is not None]

    def owners(self, name: str) -> list[tuple[Source, Reader]]:
        """The source, and then those of its parts that have a field, from the outside in."""
        (whole, *parts) = [(part, open_source(part, self.context)) for part in self.source.parts()]
        return [whole, *((part, reader) for part, reader in parts if name in reader.schema)]

    def match(self, names: Names, role: str) -> list[str]:
        return match(names, self.schema, self.reader.aliases, role, self.labels)

    def mark_picture(self, name: str, kind: Literal["image", "mask"], root: Location | None = None) -> None:
        """Have a field decoded, and moved by the geometric steps. It holds encoded bytes, file names or pixels."""
        if self.moves and self.schema[name].kind == "data":
            raise PipelineError(f'decode_image: "{name}" must be decoded before the steps that crop, resize or flip')
        if self.schema[name].is_text and self.schema[name].shape:
            raise PipelineError(f'"{name}" holds several values for each sample, so it cannot be decoded as one {kind}')
        if self.schema[name].is_text and not self.from_trainer and (self.schema[name].dtype.kind == "U" or root):
            self._roots[name] = root or self._roots.get(name)
        self.schema[name] = replace(self.schema[name], kind=kind)

    def open_named_files(self) -> None:
        """After the steps, since `fields` may say what a picture is and a step where its files are."""
        for name, root in self._roots.items():
            if self.reader.schema[name].kind == "data":
                folder = self.context.resolve(root) if root else self.owners(name)[-1][1].root or self.context.folder
                self.reader = Manifest(self.reader, name, folder, self.context.progress)
                self.schema[name] = replace(self.reader.schema[name], kind=self.schema[name].kind)

    def default_fields(self, step: str, fit_from: str | None, suitable: Collection[str]) -> list[str]:
        """With `fit_from` they are those fitted there, since a column of codes may be text in one file and numbers in
        the next."""
        if fit_from is not None and (theirs := self.fitted_in(fit_from)) is not self.fitted and step in theirs:
            suitable = [name for name in theirs[step] if name not in self.fitted.get(step, ())]
            if absent := [name for name in suitable if name not in self.schema]:
                raise UnknownFieldError(f'{step}: there is no field "{absent[0]}", which "{fit_from}" was fitted on')
        return [name for name in suitable if name not in self.labels]

    def fit(
        self,
        step: str,
        names: Collection[str],
        fit_from: str | None,
        learn: Callable[[Iterator[Slice]], Mapping[str, Any]],
    ) -> Mapping[str, Any]:
        """What `step` knows of each field: from another pipeline, or by `learn`, which is given all samples."""
        if repeated := set(names).intersection(self.fitted.get(step, ())):
            raise PipelineError(f'{step}: "{min(repeated)}" is in two such steps')
        if fit_from is not None and (theirs := self.fitted_in(fit_from)) is not self.fitted:
            if absent := [name for name in names if name not in theirs.get(step, ())]:
                raise PipelineError(f'{step}: fit_from: the pipeline "{fit_from}" has no such step for "{absent[0]}"')
            self.related.append(fit_from)
            learned: Mapping[str, Any] = {name: theirs[step][name] for name in names}
        elif self.from_trainer:
            raise PipelineError(f"{step}: there are no samples to fit on; name another pipeline under `fit_from`")
        else:
            learned = learn(self._scan(names, f"Fitting {step}"))
        self.fitted.setdefault(step, {}).update(learned)
        return learned

    def _scan(self, names: Collection[str], purpose: str) -> Iterator[Slice]:
        for samples in scan(self.reader, names, self.context.progress, purpose):
            for stage in self.stages:
                stage(samples)
            yield samples
