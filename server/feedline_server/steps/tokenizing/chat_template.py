"""Renders a chat template in Jinja's sandbox as `transformers` does, and finds the assistant's parts of the text.

A template may mark those parts with `{% generation %}`. In one that does not, every loop is made to report the message
that it is at, and a message's turn is what the template writes meanwhile. Rendering ever longer beginnings of a
conversation would not do, since many templates write the last turn differently from the others.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from feedline_server.core.errors import BadSampleError, PipelineError

ASSISTANT = "assistant"
TODAY = datetime(2025, 1, 1)
"""What templates take for the present, so that the tokens do not depend on the day when they were made."""
_TRACKER = "feedline_tracker"
_LOOPS_ALLOWED = 1_000_000
_QUESTION, _ANSWER = "What a user asks", "What a model says"


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Any = None


class ChatTemplate:
    """Many threads may render at once. `given` names the template in messages."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], given: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        self._special_tokens, self._given, self._header = special_tokens, given, ""
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(_ReportingLoops().visit(tree).set_environment(environment))
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise PipelineError(f"{given}: the chat template has a fault{line}: {error}") from None
        self._has_tags = _TRACKER in variables
        if "eos_token" in variables and "eos_token" not in special_tokens:
            raise PipelineError(
                f"{given}: the chat template uses eos_token, which the tokenizer does not name. Set `eos`"
            )
        if not self._has_tags:
            self._learn_header()

    def render(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text, and where the assistant's parts begin and end. Raises a `BadSampleError`."""
        text, tracker = self._run(conversation, add_generation_prompt=False)
        if self._has_tags:
            return text, tracker.tagged
        turns = [(start, end) for role, start, end in tracker.turns if role == ASSISTANT]
        return text, [(start + self._header_length(text[start:end]), end) for start, end in turns]

    def _run(self, conversation: Conversation, *, add_generation_prompt: bool) -> tuple[str, "_Tracker"]:
        tracker, parts = _Tracker(_LOOPS_ALLOWED + 10 * len(conversation.messages) ** 2), []
        variables = {**vars(conversation), "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            for part in self._template.generate({**self._special_tokens, **variables, _TRACKER: tracker}):
                parts.append(part)
                tracker.position += len(part)
        except _EndlessError:
            raise PipelineError(f"{self._given}: the chat template's loops do not come to an end") from None
        except Exception as error:
            raise BadSampleError("unsupported", f"the chat template refuses it: {error}") from None
        return "".join(parts), tracker

    def _learn_header(self) -> None:
        """Finds what the template writes to have a model answer. That begins the assistant's turns, without loss."""
        asked = Conversation([{"role": "user", "content": _QUESTION}])
        answered = Conversation([*asked.messages, {"role": ASSISTANT, "content": _ANSWER}])
        try:
            plain, tracker = self._run(asked, add_generation_prompt=False)
            prompted, _ = self._run(asked, add_generation_prompt=True)
            shared = _common_length(plain, prompted)  # This is too long if both go on after the turn, and begin alike.
            self._header = prompted[min([shared, *(end for _, _, end in tracker.turns[-1:])]) :].lstrip()
            text, spans = self.render(answered)
        except BadSampleError as error:
            raise PipelineError(f"{self._given}: a question and its answer were tried, and {error.cause}") from None
        said = "".join(text[start:end] for start, end in spans)
        if _ANSWER not in said or _QUESTION in said:
            raise PipelineError(
                f"{self._given}: the assistant's turns cannot be told from the others in this chat template. Put "
                "{% generation %} and {% endgeneration %} around them in a copy, and name that as `chat_template`"
            )

    def _header_length(self, turn: str) -> int:
        if not self._header:
            return 0
        if (start := turn.find(self._header)) >= 0:
            return start + len(self._header)
        # The prompt may go on where a finished turn does not, as with an opening <think>.
        bare = turn.lstrip()
        return len(turn) - len(bare) + _common_length(bare, self._header)


def _common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - These are no paths.


class _EndlessError(Exception):
    pass


@dataclass
class _Tracker:
    """Is called by the template while it writes. Of loops within loops, the outermost that is at a message counts."""

    loops_left: int
    position: int = 0
    tagged: list[tuple[int, int]] = field(default_factory=list)
    turns: list[tuple[str, int, int]] = field(default_factory=list)
    """The role, the start and the end of each turn that is not empty."""
    _depth: int = 0
    _open: tuple[int, str, int] | None = None  # The depth of the present turn's loop, its role and its start.

    def generation(self, caller: Callable[[], str]) -> str:
        self.tagged.append((self.position, self.position + len(text := caller())))
        return text

    def begin_loop(self) -> None:
        self._depth += 1

    def visit(self, item: object) -> None:
        self.loops_left -= 1
        if self.loops_left < 0:
            raise _EndlessError
        self._close_turn()
        if self._open is None and isinstance(item, dict) and "role" in item:
            self._open = self._depth, item["role"], self.position

    def end_loop(self) -> None:
        self._close_turn()
        self._depth -= 1

    def _close_turn(self) -> None:
        if self._open is not None and self._open[0] == self._depth:
            (_, role, start), self._open = self._open, None
            if start < self.position:
                self.turns.append((role, start, self.position))


def _tracker_call(method: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Getattr(nodes.Name(_TRACKER, "load"), method, "load"), [*arguments], [], None, None)


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_tracker_call("generation"), [], [], body).set_lineno(line)


class _ReportingLoops(NodeTransformer):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        def report(method: str, *arguments: nodes.Expr) -> nodes.Node:
            return nodes.ExprStmt(_tracker_call(method, *arguments)).set_lineno(loop.lineno)

        self.generic_visit(loop)
        item = nodes.Name(loop.target.name, "load") if isinstance(loop.target, nodes.Name) else nodes.Const(None)
        loop.body.insert(0, report("visit", item))
        return [report("begin_loop"), loop, report("end_loop")]


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter would escape what is special in HTML."""
    known = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
