"""The step that puts documents together into rows of one length."""

from dataclasses import KW_ONLY, replace
from typing import Annotated, Literal

import numpy as np
import pydantic

from feedline._display.terminal import counted
from feedline._protocol.errors import BAD_SAMPLES_ALWAYS_ALLOWED
from feedline_server.core.definition import Count, definition, describe
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.core.packing import PackingPlan, plan_rows
from feedline_server.core.samples import Ids
from feedline_server.sources.packed import SEGMENT_IDS, PackedReader
from feedline_server.sources.remembered import Findings, Remembered
from feedline_server.sources.tokens import IGNORED, LABELS, Tokens
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.tokenize import tokens_of

_NAMED_BAD = 3


@definition
class Pack(Step, name="pack"):
    """Puts tokenized documents together into rows of one length, which are the pipeline's samples from here on.

    The features are `input_ids` and `position_ids`, which start again at each document. `features` may also name
    `segment_ids`, which number a row's documents from 1 and are 0 on padding. The `labels` are the tokens, not shifted,
    with -100 on padding, on prompts and on each document's first token in a row. Other fields are dropped.

    Attributes:
        length: The number of tokens in a row.
        split: Whether documents are joined and cut wherever a row ends. If not, they stay whole, and are put together
            so that the rows need little padding.
        too_long: What `split: false` does with a document that is longer than a row. It can `fail`, `cut` it into
            several rows' worth, or `drop` it.
    """

    length: Annotated[Count, pydantic.Field(ge=2, le=1 << 24)]
    _: KW_ONLY
    split: bool = True
    too_long: Literal["fail", "cut", "drop"] = "fail"

    def __post_init__(self) -> None:
        if self.split and self.too_long != "fail":
            raise ValueError("too_long needs `split: false`, since otherwise any document is cut where a row ends")

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.packed is not None:
            raise PipelineError("pack: the rows are packed already")
        tokens = tokens_of(builder, "pack")
        _account_for_bad(builder, tokens)
        lengths = tokens.lengths if self.split else self._fitting(builder, tokens.lengths)
        if not lengths.any():
            raise PipelineError(f"pack: none of the {counted(len(lengths), 'document')} has a token to pack")
        plan, plan_digest = self._plan(builder, lengths, builder.source_bounds())
        # Later steps take every value of a field with a fixed shape for real, so they must not see lengths.
        rows = PackedReader(builder.reader, tokens, plan, plan_digest, self.length, gives_lengths=not builder.following)
        builder.continue_from(rows, set())
        builder.computed, builder.schema[LABELS] = set(), replace(builder.schema[LABELS], fill=IGNORED)
        builder.packed, builder.unasked, builder.default_label = rows, {SEGMENT_IDS}, LABELS
        total, documents = int(rows.source_tokens.sum()), int(np.count_nonzero(lengths))
        builder.notes.append(
            f"pack puts {counted(total, 'token')} of {counted(documents, 'document')} into "
            f"{counted(len(rows), 'row')}, which are {total / len(rows) / self.length:.1%} full"
        )

    def _fitting(self, builder: PipelineBuilder, lengths: Ids) -> Ids:
        """Deals with the documents that are longer than a row. Those to drop get the length 0."""
        if not (count := int((is_long := lengths > self.length).sum())):
            return lengths
        which = f"{counted(count, 'document')} of more than {self.length:,} tokens"
        if self.too_long == "fail":
            (key,) = builder.reader.keys(np.array([lengths.argmax()]))
            raise PipelineError(
                f"pack: with `split: false`, no row can hold {which}. The longest is {key!r}, with {lengths.max():,}. "
                f"Raise `length`, set `too_long: cut` or `too_long: drop`, or put `truncate: {self.length}` before pack"
            )
        builder.notes.append(f"pack {'cuts' if self.too_long == 'cut' else 'leaves out'} {which}")
        if self.too_long == "drop" and count == np.count_nonzero(lengths):
            raise PipelineError(f"pack: every document has more than {self.length:,} tokens, so none is left")
        return lengths if self.too_long == "cut" else np.where(is_long, 0, lengths)

    def _plan(self, builder: PipelineBuilder, lengths: Ids, bounds: Ids) -> tuple[PackingPlan, str]:
        """Returns the plan and its digest, from the cache if an earlier start has made them."""
        pipeline = builder.context.pipeline

        def find() -> Findings:
            plan = plan_rows(lengths, bounds, self.length, split=self.split, shuffle=pipeline.shuffle)
            return digest(*plan), plan._asdict()

        remembered = Remembered(builder.source, builder.reader, builder.context, digest(lengths, bounds))
        question = [describe(self), pipeline.shuffle]
        plan_digest, arrays = remembered.findings(f"the packing of {pipeline.name}", question, find)
        return PackingPlan(**arrays), plan_digest


def _account_for_bad(builder: PipelineBuilder, tokens: Tokens) -> None:
    """Applies the pipeline's rules for bad samples to its documents. A bad one is in no row, so no stream meets it."""
    if not (count := len(tokens.bad)):
        return
    pipeline, ids = builder.context.pipeline, sorted(tokens.bad)[:_NAMED_BAD]
    keys = builder.reader.keys(np.array(ids))
    named = "; ".join(f"{key!r}: {tokens.bad[number].cause}" for number, key in zip(ids, keys, strict=True))
    bad = f"{counted(count, 'bad document')} ({named}{'; ...' * (count > _NAMED_BAD)})"
    if pipeline.fails_on_bad:
        raise PipelineError(f"pack: `on_error: fail` does not allow {bad}")
    if count > max(BAD_SAMPLES_ALWAYS_ALLOWED, pipeline.max_bad_fraction * len(tokens.lengths)):
        raise PipelineError(f"pack: among {len(tokens.lengths):,}, `max_bad_fraction` does not allow {bad}")
    builder.notes.append(f"pack leaves out {bad}")
