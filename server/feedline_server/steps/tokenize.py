"""The step that turns text into tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from feedline._display.terminal import counted
from feedline._protocol.arguments import unknown
from feedline_server.cache.fill import UnfilledError
from feedline_server.core.allowance import reserve
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Slice
from feedline_server.sources.context import Context
from feedline_server.sources.tokens import (
    IGNORED,
    INPUT_IDS,
    LABELS,
    TOKEN_FIELDS,
    TokenReader,
    Tokens,
    set_token_columns,
)
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.cache import after_random
from feedline_server.steps.stages import CodeStage
from feedline_server.steps.tokenizing.model_files import ModelFiles, ModelLocation

if TYPE_CHECKING:
    from feedline_server.steps.tokenizing.documents import DocumentEncoder


@definition
class Tokenize(Step, name="tokenize"):
    """Turns text into `input_ids`, and into `labels`, which are the same tokens with -100 where there is no loss.

    The tokens are made once and cached. They include those that the tokenizer itself puts around a text, as BERT's and
    Llama's do. Text that spells a special token stays text. Other fields are served only if the pipeline names them,
    except for pictures, sounds and a `label`.

    Attributes:
        tokenizer: A `tokenizer.json` of Hugging Face's `tokenizers`, a model's folder, or its name on the Hub.
        field: The field with the text.
        prompt: A field whose tokens come before those of `field`, and have no loss.
        messages: A field with conversations, in place of `field`. Only the assistant's turns have loss.
        chat_template: A Jinja file, or another model's folder or name, in place of the tokenizer's own template.
        eos: A token that ends each text. With `messages` it is not added, and is the template's `eos_token`.
    """

    tokenizer: ModelLocation
    _: KW_ONLY
    field: str = "text"
    prompt: str | None = None
    messages: str | None = None
    chat_template: ModelLocation | None = None
    eos: str | None = None

    foreign_options: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("max_length", "truncation"), "put a step such as `truncate: 512` after this one"),
        "padding": "each batch is padded to its longest row. For one width, set `fields: {input_ids: {pad_to: 512}}`",
    }

    def __post_init__(self) -> None:
        if self.messages is not None and (self.field, self.prompt) != ("text", None):
            raise ValueError("messages takes the place of field and prompt, so give only one or the other")
        if self.messages is None and self.chat_template is not None:
            raise ValueError("chat_template needs `messages`, the field with the conversations")
        if any(mark in str(self.chat_template) for mark in ("{%", "{{")):
            raise ValueError("chat_template names a file or a model. Save this template in a file, such as chat.jinja")
        if self.prompt == self.field:
            raise ValueError(f'"{self.field}" cannot be both the prompt and the field. Name the answer as `field`')

    def recipe(self, context: Context) -> dict[str, Any]:
        options = [self.name, self.field, self.prompt, self.messages, self.eos]
        return {"steps": options, "tokenizer": self._loaded(context)[1]}

    def add_to(self, builder: PipelineBuilder) -> None:
        (encoder, digest), fields = self._loaded(builder.context), self._fields(builder)
        taken = builder.schema.keys() | builder.reader.schema.keys()
        if clash := taken & ({*TOKEN_FIELDS} if encoder.form.has_prompts else {INPUT_IDS}):
            raise PipelineError(f'tokenize: there is a field "{min(clash)}" already. Give the source a `prefix`')
        names = [name for name in TOKEN_FIELDS if name not in taken]
        main = builder.reader.main_field
        if builder.from_trainer:
            builder.stages.append(_TokenizeStage(encoder, fields, names))
            builder.schema |= dict.fromkeys(names, Field(np.dtype(np.int64), (None,)))
            builder.computed |= {*names}
        else:
            reader = TokenReader(builder.reader, _cached_tokens(builder, encoder, fields), names)
            reader.fingerprint = {**reader.fingerprint, "tokenizer": digest}
            builder.stages = [
                replace(stage, bypassing=reader.names) if isinstance(stage, CodeStage) else stage
                for stage in builder.stages
            ]
            builder.reader = reader
            builder.schema |= {name: reader.schema[name] for name in names}
        fills = {INPUT_IDS: encoder.form.pad_id, LABELS: IGNORED}
        builder.schema |= {name: replace(builder.schema[name], fill=fills[name]) for name in names}
        builder.token_fields, builder.special_tokens = names, encoder.form.special
        media = {name for name, field in builder.schema.items() if field.kind != "data"} | {main} - {*fields}
        builder.unasked = builder.schema.keys() - media - builder.sounds - {INPUT_IDS}
        if encoder.form.has_prompts or "label" not in builder.tree:
            builder.default_label = LABELS
        has_end = self.eos is not None or self.messages is not None or encoder.form.special[1]
        if not has_end and LABELS in names and LABELS in builder.labels:
            builder.notes.append("no token ends a document, so a model cannot learn to stop. To add one, set `eos`")

    def _fields(self, builder: PipelineBuilder) -> list[str]:
        """Returns the fields that the tokens are made of, in their order."""
        from feedline_server.steps.tokenizing.conversations import message_fields

        if self.messages is not None:
            return message_fields(self.messages, builder.schema)
        fields = []
        for option, given in {"prompt": self.prompt, "field": self.field}.items():
            if given is None:
                continue
            if (name := given if given in builder.schema else builder.reader.aliases.get(given)) not in builder.schema:
                raise UnknownFieldError(f"tokenize: {option}: {self._why_missing(given, builder.schema.keys())}")
            if not (field := builder.schema[name]).is_text or not field.is_scalar:
                raise PipelineError(f'tokenize: {option}: "{name}" is {field.spec(name)}, not one text for each sample')
            fields.append(name)
        return fields

    def _why_missing(self, given: str, names: Collection[str]) -> str:
        chats = [name.rpartition(".")[0] for name in names if name.endswith((".role", ".from"))]
        if self.prompt in chats:  # `messages` alone would lose the prompts or the answers.
            return (
                f'"{self.prompt}" holds conversations, and a prompt must be text. Join each prompt and its answer in '
                "one list of messages, and name that field as `messages`"
            )
        if given in chats:
            return f'"{given}" holds conversations, so write `messages: {given}`'
        if "{" in given:
            return f'"{given}" must be the name of a field. To fill in a template, put a NumpyMap before tokenize'
        return unknown("field", given, names) + (f". For conversations, write `messages: {chats[0]}`" if chats else "")

    def _loaded(self, context: Context) -> "tuple[DocumentEncoder, str]":
        """Returns the encoder, and a digest of all that it has taken from files. Equal steps load them only once."""
        if self not in (loaded := context.shared.loaded):
            loaded[self] = self._load(context)
        encoder, digest = loaded[self]
        return encoder, digest

    def _load(self, context: Context) -> "tuple[DocumentEncoder, str]":
        from feedline_server.steps.tokenizing.chat_template import ChatTemplate
        from feedline_server.steps.tokenizing.conversations import ChatEncoder
        from feedline_server.steps.tokenizing.documents import TextEncoder
        from feedline_server.steps.tokenizing.tokenizer import Tokenizer

        tokenizer = Tokenizer(files := ModelFiles.find("tokenizer", self.tokenizer, context), self.eos)
        content: list[object] = [tokenizer.digest, tokenizer.pad_id]
        if self.messages is None:
            return TextEncoder(tokenizer, self.eos, has_prompts=self.prompt is not None), digest_of_value(content)
        if self.chat_template is not None:
            files = ModelFiles.find("chat_template", self.chat_template, context)
        if (source := files.chat_template()) is None:
            raise PipelineError(f"{files.given}: there is no chat template. Name a file or a model as `chat_template`")
        encoder = ChatEncoder(tokenizer, ChatTemplate(source, tokenizer.named, files.given), self.messages)
        return encoder, digest_of_value([*content, source, tokenizer.named])


def tokens_of(builder: PipelineBuilder, step: str) -> Tokens:
    """Returns the cached tokens of the builder's samples, for a step that needs them as `tokenize` has made them."""
    if builder.from_trainer:
        raise PipelineError(f"{step} needs all documents beforehand, so it cannot work on the items of a request")
    if (tokens := builder.reader.tokens) is None or INPUT_IDS not in builder.schema:
        raise PipelineError(f"{step} needs a `tokenize` step before it, with no `cache` between them")
    if not builder.computed.isdisjoint(TOKEN_FIELDS) or builder.plan([INPUT_IDS], shortest=True).runs_code:
        raise PipelineError(
            f"{step} takes the tokens as `tokenize` has made them. Put the steps that change them after it"
        )
    return tokens


def _cached_tokens(builder: PipelineBuilder, encoder: "DocumentEncoder", fields: Sequence[str]) -> Tokens:
    from feedline_server.steps.tokenizing.work import TokenWork

    if builder.draws.first_step is not None and builder.plan(fields, shortest=True).runs_code:
        raise after_random("the tokenize step", builder.draws.first_step)
    work = TokenWork(builder, encoder, fields)
    if not (cache := work.open_cache(builder.context)).fill.contents.whole:
        raise UnfilledError(cache.fill)
    tokens = Tokens.open(cache, work.bounds, encoder.form)
    documents, bad = len(tokens.lengths), len(tokens.bad)
    if bad:
        first = min(tokens.bad)
        example = f"{builder.reader.keys(np.array([first]))[0]!r}: {tokens.bad[first].cause}"
        if bad == documents:
            raise PipelineError(f"tokenize: every sample is bad. The first is {example}")
    note = f"tokenize makes {counted(int(tokens.lengths.sum()), 'token')} of {counted(documents, 'document')}"
    builder.notes.append(note + (f", of which {bad:,} are bad, such as {example}" if bad else ""))
    return tokens


@dataclass(frozen=True)
class _TokenizeStage:
    """Tokenizes the items of a request, which no cache can hold."""

    encoder: "DocumentEncoder"
    fields: Sequence[str]
    names: Sequence[str]

    def needs(self, wanted: set[str]) -> set[str]:
        return wanted if wanted.isdisjoint(self.names) else wanted - {*self.names} | {*self.fields}

    def __call__(self, samples: Slice) -> None:
        if all(name in samples.fields for name in self.fields):
            reserve(self.encoder.memory_for(samples, self.fields))
            set_token_columns(samples, self.names, *self.encoder.encode(samples, self.fields))
