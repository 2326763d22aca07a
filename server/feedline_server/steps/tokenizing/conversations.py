"""Reads conversations from a slice's fields, and makes their tokens."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tokenizers

from feedline._protocol.arguments import unknown
from feedline_server.cache.token_pages import TokenFormat, TokenRun
from feedline_server.core.columns import value_at
from feedline_server.core.errors import BadSampleError, PipelineError, UnknownFieldError, few
from feedline_server.core.samples import Ids, Schema, Slice
from feedline_server.steps.tokenizing.chat_template import ASSISTANT, ChatTemplate, Conversation
from feedline_server.steps.tokenizing.documents import DocumentEncoder, checked_text
from feedline_server.steps.tokenizing.tokenizer import Tokenizer

_SHARE_GPT_ROLES = {"human": "user", "gpt": ASSISTANT}
_AS_JSON = (
    "Give each conversation as JSON text. For a JSON Lines file, use `source: {type: text, path: ...}` and "
    "`messages: text`"
)


def message_fields(name: str, schema: Schema) -> list[str]:
    """Returns the fields that hold the conversations: one with JSON text, or a list for each key of the messages."""
    if name in schema and schema[name].is_text and not schema[name].shape:
        return [name]
    keys = {field.removeprefix(f"{name}."): field for field in schema if field.startswith(f"{name}.")}
    if name in schema:
        _refuse_form(name, f"is {schema[name].spec(name)}")
    if not keys:
        names = dict.fromkeys(field.partition(".")[0] for field in schema)
        raise UnknownFieldError(f"tokenize: messages: {unknown('field', name, names)}")
    if nested := [field for key, field in keys.items() if "." in key or len(schema[field].shape) > 1]:
        raise PipelineError(
            f"tokenize: messages: a table does not keep nested values whole ({few(nested)}). {_AS_JSON}"
        )
    if "tools" in schema or any(field.startswith("tools.") for field in schema):
        raise PipelineError(f"tokenize: messages: the field `tools` would be left out. {_AS_JSON}")
    if not ({"role", "content"} <= keys.keys() or {"from", "value"} <= keys.keys()):
        _refuse_form(name, f"has the keys {few(keys)}")
    if any(len(schema[field].shape) != 1 for field in keys.values()):
        _refuse_form(name, "is no list")
    return [*keys.values()]


def _refuse_form(name: str, fault: str) -> NoReturn:
    raise PipelineError(f'tokenize: messages: "{name}" {fault}, and should list objects with a `role` and a `content`')


class ChatEncoder(DocumentEncoder):
    """Special tokens count only where the template writes them.

    Those in messages are replaced by secret names while the template runs. The template's own are then replaced by
    other secret names, which the tokenizer has been taught, and the messages get their text back.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, name: str) -> None:
        self.form = TokenFormat(tokenizer.dtype, True, tokenizer.pad_id, (0, 0))
        self._tokenizer, self._template, self._name = tokenizer, template, name
        secret, special = secrets.token_hex(8), [token for token in tokenizer.added if token["special"]]
        self._hidden = {token["content"]: f"<{secret}h{number}>" for number, token in enumerate(special)}
        taught = {token["content"]: f"<{secret}t{number}>" for number, token in enumerate(special)}
        self._for_tokenizer = taught | {hidden: spelling for spelling, hidden in self._hidden.items()}
        spellings = "|".join(map(re.escape, sorted(taught, key=len, reverse=True))) or "(?!)"
        self._special, self._replaced = re.compile(spellings), re.compile(rf"<{secret}h\d+>|{spellings}")

        flags = "single_word", "lstrip", "rstrip", "normalized"
        library = tokenizer.library
        library.add_tokens([tokenizers.AddedToken(taught[t["content"]], **{f: t[f] for f in flags}) for t in special])
        self._true_ids = np.arange(max(library.get_vocab().values()) + 1).astype(tokenizer.dtype)
        for spelling, alias in taught.items():
            self._true_ids[library.token_to_id(alias)] = tokenizer.id_of(spelling)

    def encode(self, samples: Slice, fields: Sequence[str]) -> tuple[TokenRun, Ids]:
        texts, edges = [], []
        for row in range(len(samples)):
            text, own = "", list[int]()
            try:
                if row not in samples.bad:
                    text, own = self._rendered(self._conversation(samples, fields, row))
            except BadSampleError as error:
                samples.mark_bad(row, error.reason, error.cause)
            except RecursionError:
                samples.mark_bad(row, "corrupt", "its JSON is nested too deeply")
            texts.append(text)
            edges.append(np.array(own, np.int64))
        ids, has_loss = [], []
        for encoding, own_edges in zip(self._tokenizer.encodings(texts, with_offsets=True), edges, strict=True):
            ids.append(self._true_ids[np.array(encoding.ids, np.int64)])
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            # A token has loss if more of the assistant's parts begin before its end than are over at its start.
            has_loss.append(own_edges[::2].searchsorted(ends) > own_edges[1::2].searchsorted(starts, "right"))
        return TokenRun(np.concatenate(ids), np.concatenate(has_loss)), np.array([*map(len, ids)], np.int64)

    def _conversation(self, samples: Slice, fields: Sequence[str], row: int) -> Conversation:
        if fields[0] == self._name:
            messages, tools = _parsed(checked_text(samples.fields[self._name][row], self._name))
        else:
            keys = [field.removeprefix(f"{self._name}.") for field in fields]
            lists = [value_at(samples, field, row).tolist() for field in fields]
            # A table gives a message that lacks a key "" or NaN for it.
            pairs = (zip(keys, values, strict=True) for values in zip(*lists, strict=False))
            messages = [{k: v for k, v in each if k in ("content", "value") or (v != "" and v == v)} for each in pairs]
            tools = None
        messages = [*map(_with_role, messages)]
        if not any(message["role"] == ASSISTANT for message in messages):
            roles = few([*dict.fromkeys(str(message["role"]) for message in messages)]) or "none"
            raise BadSampleError("empty", f"no message has the role assistant, so nothing has loss; it has {roles}")
        if any(each["role"] == ASSISTANT and not any(each[key] for key in each if key != "role") for each in messages):
            raise BadSampleError("empty", "a message of the assistant is empty")
        return Conversation(self._hiding(messages), self._hiding(tools))

    def _hiding(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            return self._special.sub(lambda found: self._hidden[found[0]], checked_text(value, self._name))
        if isinstance(value, dict):
            return {self._hiding(key): self._hiding(item) for key, item in value.items()}
        return [*map(self._hiding, value)] if isinstance(value, list) else value

    def _rendered(self, conversation: Conversation) -> tuple[str, list[int]]:
        """Returns the text for the tokenizer, and the starts and ends of the assistant's parts in turns."""
        text, spans = self._template.render(conversation)
        edges = np.array([span for span in spans if span[0] < span[1]], np.int64).reshape(-1)
        moved, parts, done = edges.copy(), list[str](), 0
        for found in self._replaced.finditer(text):
            parts += text[done : found.start()], (new := self._for_tokenizer[found[0]])
            moved[edges.searchsorted(done := found.end()) :] += len(new) - len(found[0])
        return "".join([*parts, text[done:]]), moved.tolist()


def _parsed(text: str) -> tuple[list[Any], Any]:
    """Returns the messages and the tools in JSON text, which is a list of messages or an object with one."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise BadSampleError("corrupt", f"the conversation is not JSON: {error}") from None
    whole = value if isinstance(value, dict) else {"messages": value}
    messages, tools = whole.get("messages", whole.get("conversations")), whole.get("tools")
    if not isinstance(messages, list):
        raise BadSampleError("corrupt", 'the conversation is neither a list nor an object with the list "messages"')
    return messages, tools


def _with_role(message: object) -> Mapping[str, Any]:
    """Returns a message as templates take it, also if it has ShareGPT's keys."""
    if isinstance(message, dict):
        given = {key: value for key, value in message.items() if value is not None}
        if given.get("tool_calls") and "content" in message:  # Some templates know a call by its content of None.
            given["content"] = message["content"]
        if "role" not in given and isinstance(given.get("from"), str):
            role = given.pop("from")
            given |= {"role": _SHARE_GPT_ROLES.get(role, role), "content": given.pop("value", "")}
        if isinstance(role := given.get("role"), str | bytes):
            return given | {"role": checked_text(role, "role")}
    raise BadSampleError("corrupt", "a message has no role")
