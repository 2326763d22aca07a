"""The step that limits the length of tokens, sounds and other lists."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from feedline._display.terminal import counted
from feedline_server.cache.token_pages import PAGE_TOKENS
from feedline_server.core.allowance import reserve
from feedline_server.core.definition import Count, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids, Slice
from feedline_server.core.selection import Names
from feedline_server.sources.scanning import spread
from feedline_server.sources.tokens import INPUT_IDS, LABELS, TokenReader, Tokens
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.stages import CodeStage
from feedline_server.storage.watch import retrying

_TOKENS_TRIED = 1 << 19


@definition
class Truncate(Step, name="truncate"):
    """Shortens the values that are longer than `length`.

    Tokens keep those that the tokenizer itself puts around a text, such as BERT's `[SEP]`, as with `tokenizers`. A
    text that is cut on the right loses the `eos` of `tokenize`, since it does not end there.

    Attributes:
        fields: The names or patterns of the fields. By default they are the tokens and their labels, or without
            `tokenize` all fields whose length varies.
        side: The end that is cut off.
    """

    length: Annotated[Count, pydantic.Field(ge=1, lt=2**31)]
    _: KW_ONLY
    fields: Names | None = None
    side: Literal["right", "left"] = "right"

    def add_to(self, builder: PipelineBuilder) -> None:
        names = self._names(builder)
        token_names = [name for name in names if name in builder.token_fields]
        before, after = builder.special_tokens if token_names else (0, 0)
        if self.length <= before + after:
            raise PipelineError(
                f"truncate: the tokenizer adds {counted(before + after, 'token')} to each text, so a length of "
                f"{self.length} leaves no room for the text"
            )
        gap = self.length - after if self.side == "right" else before
        for name in names:
            field = builder.schema[name]
            shape = (field.shape[0] and min(field.shape[0], self.length), *field.shape[1:])
            builder.schema[name] = replace(field, shape=shape, longest=min(field.longest, self.length))
        if token_names and (tokens := _unread_tokens(builder)) is not None:
            self._shorten_in_reader(builder, tokens, token_names, gap)
            names = [name for name in names if name not in token_names]
        if names:
            builder.stages.append(_TruncateStage(tuple(names), self.length, gap))
            builder.computed |= {*names}

    def _names(self, builder: PipelineBuilder) -> list[str]:
        schema, moving = builder.schema, builder.moving_fields
        if builder.packed is not None:
            raise PipelineError("truncate: packed rows have one length. To shorten documents, put truncate before pack")
        tokens = [name for name in builder.token_fields if name in schema and schema[name].shape]
        if self.fields is not None:
            names = builder.match(self.fields, self.name, with_labels=True)
            names += [] if set(names).isdisjoint(tokens) else [name for name in tokens if name not in names]
        elif not (names := tokens or [name for name, field in schema.items() if field.varies and name not in moving]):
            raise PipelineError(
                "truncate: no field has a length that varies. Put it after `tokenize`, or name `fields`"
            )
        for name in names:
            if name in moving or not schema[name].shape or schema[name].ragged:
                raise PipelineError(f'truncate: "{name}" is not a plain list of values, so it cannot be shortened')
        return names

    def _shorten_in_reader(self, builder: PipelineBuilder, tokens: Tokens, names: list[str], gap: int) -> None:
        """The tokens that are cut off are then never read, and `pack` and `group_by` see the new lengths."""
        excess = (tokens.lengths - self.length).clip(0)
        reader = TokenReader(builder.reader, tokens.without(gap, excess), names)
        advice = "Raise its length" + ", or set `side: left` to keep the answers" * (self.side == "right")
        may_lose = tokens.has_prompts and LABELS in builder.labels and excess.any()
        if may_lose and (share := _share_without_loss(reader.tokens, self.length)):
            if share == 1:
                raise PipelineError(f"truncate: {self.length:,} tokens leave the documents none with loss. {advice}")
            builder.notes.append(f"after truncate, about {share:.1%} of the documents have no loss. {advice}")
        reader.sample_bytes = builder.reader.sample_bytes
        builder.reader = reader
        builder.notes.append(
            f"truncate shortens {counted(int((excess > 0).sum()), 'document')}, and leaves out "
            f"{excess.sum() / max(tokens.lengths.sum(), 1):.1%} of the tokens"
        )


def _share_without_loss(tokens: Tokens, longest: int) -> float:
    """Estimates the share of documents in which no token has loss. It is 1 only if that holds for them all."""
    good = np.flatnonzero(tokens.lengths)
    rows = max(_TOKENS_TRIED // max(longest, PAGE_TOKENS), 1)

    def have_loss(ids: Ids) -> NDArray[np.bool_]:
        lengths = tokens.lengths[ids]
        has_loss = tokens.read(ids, np.zeros_like(ids), lengths, retrying).has_loss
        assert has_loss is not None
        return np.logical_or.reduceat(has_loss, lengths.cumsum() - lengths)

    if (tried := have_loss(good[spread(len(good), rows)])).any():
        return 1 - float(tried.mean())
    return 0.999 if any(have_loss(good[at : at + rows]).any() for at in range(0, len(good), rows)) else 1


def _unread_tokens(builder: PipelineBuilder) -> Tokens | None:
    """Gives the reader's tokens, if no step since `tokenize` has seen or changed them."""
    tokens = builder.reader.tokens
    is_seen = any(isinstance(stage, CodeStage) and INPUT_IDS in stage.inputs for stage in builder.stages)
    is_changed = not builder.computed.isdisjoint(builder.token_fields)
    return None if tokens is None or tokens.gap is not None or is_seen or is_changed else tokens


@dataclass(frozen=True)
class _TruncateStage:
    names: tuple[str, ...]
    length: int
    gap: int
    """The place from which a long value's excess is left out."""

    def __call__(self, samples: Slice) -> None:
        for name in self.names:
            if (column := samples.fields.get(name)) is None or column.shape[1] <= self.length:
                continue
            if self.gap == self.length:
                samples.fields[name] = column[:, : self.length]
                continue
            reserve(len(column) * self.length * (math.prod(column.shape[2:]) * column.itemsize + 16))
            lengths = samples.lengths.get(name, np.full(len(column), column.shape[1]))
            places = np.arange(self.length)
            places = places + (places >= self.gap) * (lengths[:, None] - self.length).clip(0)
            samples.fields[name] = column[np.arange(len(column))[:, None], places]
        self.measure(samples)

    def measure(self, samples: Slice) -> None:
        for name in samples.lengths.keys() & self.names:
            samples.lengths[name] = samples.lengths[name].clip(max=self.length)
