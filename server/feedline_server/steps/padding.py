"""The last stages of a pipeline, which pad the fields whose length varies."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from feedline._display.terminal import counted
from feedline._protocol.batch import padded
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import lengths_of
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.sources.tokens import INPUT_IDS
from feedline_server.steps.builder import PipelineBuilder

ATTENTION_MASK = "attention_mask"


def add_attention_mask(builder: PipelineBuilder) -> None:
    """Give tokens that will be padded their mask. It is made after all steps, since those may change their length."""
    tokens = builder.schema.get(INPUT_IDS) if builder.token_fields else None
    if tokens is None or not tokens.varies or ATTENTION_MASK in builder.computed:
        return
    builder.stages.append(_MaskStage())
    builder.schema[ATTENTION_MASK] = Field(np.dtype(np.int64), (None,), longest=tokens.longest)
    builder.computed.add(ATTENTION_MASK)
    builder.unasked.discard(ATTENTION_MASK)


def add_padding(builder: PipelineBuilder) -> None:
    """Add the stages for `fill` and `pad_to`."""
    lengths = _fixed_lengths(builder)
    if INPUT_IDS in lengths:
        _check_tokens_fit(builder, lengths[INPUT_IDS])
    for name, field in builder.schema.items():
        options, length = builder.options_of(name), lengths.get(name)
        fill = None if options.kind == "mask" else options.fill
        if length is not None and (field.is_picture or not field.shape or field.ragged):
            raise PipelineError(f'fields: "{name}" has no length, so it cannot have a pad_to')
        is_packed = builder.packed is not None and name not in builder.computed
        if is_packed and length is not None and field.shape[0] not in (None, length):
            raise PipelineError(
                f'fields: "{name}" cannot have a pad_to, since packed rows have one length. Set it in pack'
            )
        if fill is not None:
            if field.is_text or field.is_picture or not field.shape or field.ragged:
                raise PipelineError(
                    f'fields: "{name}" is {field.spec(name)}, and a fill is for a list of numbers, or for `kind: mask`'
                )
            if builder.packed is not None and not builder.packed.gives_lengths and not field.varies:
                raise PipelineError(f'fields: "{name}" can have a fill only if `pack` is the last step')
            field = replace(field, fill=fill)
        if field.fill:
            _check_fits(name, field)
        blank = field.spec(name).blank
        if (field.fill and field.varies) or fill is not None:
            builder.stages.append(partial(_fill, name, blank))
        if length is not None:
            builder.stages.append(partial(_pad, name, length, blank))
            field = replace(field, shape=(length, *field.shape[1:]))
        builder.schema[name] = field


def _fixed_lengths(builder: PipelineBuilder) -> dict[str, int]:
    """Give each field's `pad_to`. That of boxes or of tokens also holds for the fields that go with them."""
    given = {name: options.pad_to for name, options in builder.options.items() if options.pad_to is not None}
    names = [*builder.token_fields, ATTENTION_MASK] if builder.token_fields else []
    tokens = [name for name, field in builder.schema.items() if name in names and field.varies]
    companions = {**builder.boxes.per_box, **dict.fromkeys(tokens, tokens)}
    return {other: length for name, length in given.items() for other in companions.get(name, ())} | given


def _check_tokens_fit(builder: PipelineBuilder, length: int) -> None:
    """Refuse documents that are known to be too long, which streams would otherwise leave out as bad samples."""
    if (tokens := builder.reader.tokens) is None or not builder.computed.isdisjoint(builder.token_fields):
        return
    if (count := int((tokens.lengths > length).sum())) and not builder.plan([INPUT_IDS], shortest=True).runs_code:
        raise PipelineError(
            f"fields: a pad_to of {length:,} cannot hold {counted(count, 'document')}. Raise it to "
            f"{tokens.lengths.max():,}, or add the step `truncate: {length}`"
        )


def _check_fits(name: str, field: Field) -> None:
    with np.errstate(all="ignore"):
        stored = np.array(field.fill).astype(field.dtype)
    if not (np.isfinite(stored) if field.dtype.kind == "f" else stored.item() == field.fill):
        raise PipelineError(
            f'fields: "{name}" is {field.dtype}, which cannot hold its fill of {field.fill}. Give it another `fill`, '
            "or a wider type with the step `cast`"
        )


class _MaskStage:
    def needs(self, wanted: set[str]) -> set[str]:
        return wanted - {ATTENTION_MASK} | {INPUT_IDS} if ATTENTION_MASK in wanted else wanted

    def __call__(self, samples: Slice) -> None:
        if (tokens := samples.fields.get(INPUT_IDS)) is not None:
            lengths = samples.lengths[ATTENTION_MASK] = lengths_of(samples, INPUT_IDS)
            mask = samples.allocate(ATTENTION_MASK, tokens.shape[1:2], np.int64)
            np.less(np.arange(tokens.shape[1]), lengths[:, None], out=mask)

    def measure(self, samples: Slice) -> None:
        if INPUT_IDS in samples.lengths:
            samples.lengths[ATTENTION_MASK] = samples.lengths[INPUT_IDS]


def _fill(name: str, blank: object, samples: Slice) -> None:
    if name in samples.fields and name in samples.lengths:
        column = samples.fields[name]
        is_padding = np.arange(column.shape[1]) >= samples.lengths[name][:, None]
        reserve(column.nbytes)
        samples.fields[name] = column = column.copy()  # Another field may be the same array.
        column[is_padding] = blank


def _pad(name: str, length: int, blank: object, samples: Slice) -> None:
    if name in samples.fields:
        lengths = lengths_of(samples, name)
        for row in np.flatnonzero(lengths > length).tolist():
            cause = f'"{name}" has the length {lengths[row]}, more than its pad_to of {length}'
            samples.mark_bad(row, "too_large", cause)
        column = samples.fields[name]
        reserve(len(samples) * length * math.prod(column.shape[2:]) * column.itemsize)
        samples.fields[name] = padded(column[:, :length], length, blank)
        samples.lengths[name] = lengths.clip(max=length)
