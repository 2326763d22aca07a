"""Writes the generated parts of docs/reference from the docstrings, signatures, flags and metrics of the code.

Each page has an introduction that is written by hand, and then the line MARK, below which this script writes.
"""

import dataclasses
import difflib
import inspect
import re
import sys
import tempfile
import typing
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import click
import griffe
from prometheus_client.parser import text_string_to_metric_families

import feedline
import feedline_server as fs
from feedline._cli import main as feedline_command
from feedline_server.sources.base import Source
from feedline_server.steps.base import Step
from feedline_server.steps.batch.base import BatchStep

ROOT = Path(__file__).resolve().parent.parent
MARK = "<!-- scripts/generate-reference.py writes the rest of this page. -->\n"
LOADERS = ("torch", "transformers", "keras", "tensorflow", "jax")
# A release promises whatever its manual shows, so the reference leaves out these members, which are not for users.
INTERNAL = {"blank", "is_text", "items", "num_batches", "progress", "readable", "typical_bytes", "work_done"}


@dataclasses.dataclass
class Entry:
    """One class, function or command, as the reference shows it."""

    title: str
    signature: str
    text: str
    options: dict[str, str]
    """The description of each option, by its name in Markdown."""

    def __str__(self) -> str:
        return paragraphs(
            f"### {self.title}", self.signature and code([self.signature]), self.text, bullets(self.options)
        )


def paragraphs(*parts: object) -> str:
    return "\n\n".join(filter(None, map(str, parts)))


def bullets(options: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {text}" for name, text in options.items())


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def parse(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Split a docstring in Google's form into its text and the entries under `Args:` or `Attributes:`."""
    text, *sections = re.split(
        r"^(Args|Attributes|Returns|Yields|Raises):\n", inspect.cleandoc(docstring or ""), flags=re.M
    )
    options = {}
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        if heading in ("Args", "Attributes"):
            for entry in re.split(r"\n(?=    \S)", body.strip()):
                names, _, description = " ".join(entry.split()).partition(": ")
                options[code(names.split(", "))] = description
        else:
            text += f" {heading}: {body}"
    return paragraphs(*(" ".join(part.split()) for part in text.split("\n\n"))), options


# Pipelines, sources and steps. Their fields exist only at run time.


def choices(annotation: object) -> list[str]:
    """The texts in any `Literal` within a type."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return [value for value in arguments if isinstance(value, str)]
    return [choice for argument in arguments for choice in choices(argument)]


def default_text(value: object) -> str:
    """A default as Python code, with fractions such as 4/3 rounded."""
    return re.sub(r"(\.\d{3})\d+", r"\1", repr(value)).replace("'", '"')


def definition_entry(cls: Any) -> Entry:
    options: dict[str, str] = {}
    for base in cls.__mro__[::-1]:
        options |= parse(vars(base).get("__doc__"))[1]

    everywhere = {field.name for field in dataclasses.fields(Source)} if issubclass(cls, Source) else set()
    fields = [field for field in dataclasses.fields(cls) if field.init and field.name not in everywhere]
    arguments = []
    for field in sorted(fields, key=lambda field: bool(field.kw_only)):
        if field.kw_only and "*" not in arguments:
            arguments.append("*")
        has_default = field.default is not dataclasses.MISSING
        arguments.append(f"{field.name}={default_text(field.default)}" if has_default else field.name)
        if values := choices(field.type):
            described = options.get(name := code([field.name]), "")
            if not all(value in described for value in values):
                quoted = [value if value.isidentifier() else f'"{value}"' for value in values]
                options[name] = f"{described} Accepts {code(quoted)}.".lstrip()

    names = [name for name, named in getattr(cls, "types", {}).items() if named is cls]
    if not names or any(field.name == "function" for field in fields):  # YAML cannot give a function.
        names = [f"fs.{cls.__name__}"]
    text = parse(cls.__doc__)[0] + (f" YAML also accepts {code(names[1:])}." if names[1:] else "")
    return Entry(code(names[:1]), f"fs.{cls.__name__}({', '.join(arguments)})", text, options)


def definitions(is_wanted: Callable[[type], bool]) -> str:
    """The public definitions that are wanted. An option that several describe alike comes once, before them."""
    public = [getattr(fs, name) for name in fs.__all__]
    entries = [definition_entry(cls) for cls in public if dataclasses.is_dataclass(cls) and is_wanted(cls)]
    counts = Counter(option for entry in entries for option in entry.options.items())
    shared: dict[str, str] = {}
    for (name, text), count in counts.most_common():
        if count > 2:
            shared.setdefault(name, text)
    for entry in entries:
        entry.options = {name: text for name, text in entry.options.items() if shared.get(name) != text}
    entries.sort(key=lambda entry: (entry.title != "`fs.Pipeline`", entry.title.startswith("`fs."), entry.title))
    return paragraphs(f"## Shared options\n\n{bullets(shared)}" if shared else "", "## Definitions", *entries)


def sources_page() -> str:
    return definitions(lambda cls: issubclass(cls, Source) or cls is fs.Feature)


def steps_page() -> str:
    return definitions(lambda cls: issubclass(cls, Step | BatchStep) or cls is fs.View)


def pipeline_page() -> str:
    text, options = parse(fs.serve.__doc__)
    call = "fs.serve(pipelines, **settings)"
    serve = Entry("`fs.serve`", call, text, {"`pipelines`": options["`pipelines`"]})  # The flags explain the rest.

    server = load("server", "feedline_server")
    classes = [python_entry(server[name], f"fs.{name}") for name in ("Server", "PipelineError")]
    elsewhere = (Source, Step, BatchStep, fs.Feature, fs.View)
    return paragraphs(definitions(lambda cls: not issubclass(cls, elsewhere)), "## Serving", serve, *classes)


# The client. Its source is read and not imported, so that no framework has to be installed.


def load(folder: str, package: str) -> Any:
    return griffe.load(package, search_paths=[ROOT / folder], allow_inspection=False)


def signature(function: Any, name: str) -> str:
    kinds, arguments = griffe.ParameterKind, []
    for parameter in function.parameters:
        if parameter.kind is kinds.keyword_only and not any(argument.startswith("*") for argument in arguments):
            arguments.append("*")
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            arguments.append(stars + parameter.name)
        elif parameter.name != "self" and not parameter.name.startswith("_"):
            arguments.append(parameter.name + ("" if parameter.default is None else f"={parameter.default}"))
    return f"{name}({', '.join(arguments)})".replace("'", '"')


def documentation(member: Any) -> tuple[str, dict[str, str]]:
    return parse(member.docstring and member.docstring.value)


def python_entry(member: Any, name: str, *, is_constructed: bool = False) -> Entry:
    """Describe a function, or a class with its members. `is_constructed` says whether users call the class."""
    text, options = documentation(member)
    if member.is_function:
        return Entry(code([name]), signature(member, name), text, options)

    constructor, plain_fields = "", []
    for key, part in member.all_members.items():
        about, arguments = documentation(part)
        if key == "__init__" and is_constructed and part.lineno:  # A dataclass's own `__init__` has no line.
            constructor = signature(part, name)
            options = options | arguments
        elif key.startswith("_") or key in INTERNAL:
            continue
        elif part.is_function and about:
            nested = "".join(f"\n  {line}" for line in bullets(arguments).splitlines())
            options[code([signature(part, key)])] = about.replace("\n\n", " ") + nested
        elif about:
            options[code([key])] = about.replace("\n\n", " ")
        elif part.is_attribute and "repr=False" not in str(part.value) and code([key]) not in " ".join(options):
            plain_fields.append(key)
    if "dataclass" in member.labels and plain_fields:
        text += f" It {'also ' if options else ''}has {code(plain_fields)}."
    return Entry(code([name]), constructor, text, options)


def client_page() -> str:
    client = load("client", "feedline")
    errors = [name for name in feedline.__all__ if name.endswith(("Error", "Warning"))]
    first = ["connect", "Client", "Stream", "Epoch", "Batch"]
    names = [*first, *(name for name in feedline.__all__ if name not in first + errors)]
    parts: list[object] = ["## Streams", *(python_entry(client[name], f"feedline.{name}") for name in names)]
    parts += ["## Errors", bullets({code([name]): documentation(client[name])[0] for name in errors}), "## Loaders"]

    seen: set[tuple[str, str]] = set()
    for module in (client[name] for name in LOADERS if name in client.modules):
        exported = [module[str(name)] for name in module.exports]
        returned = {str(member.returns) for member in exported if member.is_function}
        for member in sorted(exported, key=lambda member: member.name in returned):
            entry = python_entry(member, f"{module.path}.{member.name}", is_constructed=member.name not in returned)
            repeated = [key for key, text in entry.options.items() if text and (key, text) in seen]
            seen.update(entry.options.items())
            entry.options = {key: text for key, text in entry.options.items() if key not in repeated}
            if repeated:
                entry.options[", ".join(repeated)] = "As above."
            parts.append(entry)
    return paragraphs(*parts)


# Commands and metrics.


def commands(group: click.Group = feedline_command, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        assert command is not None
        yield from commands(command, f"{name} ") if isinstance(command, click.Group) else [(prefix + name, command)]


def flag_help(option: click.Option, context: click.Context) -> tuple[str, str]:
    """A flag with its kind of value, and its help with the default but without the range of values."""
    usage, text = option.get_help_record(context) or ("", "")
    usage = re.sub(r" (INTEGER|FLOAT)( RANGE)?$", " N", usage)
    text = re.sub(r"(; |  \[)[\d.<=]*x[\d.<>=]+\]$", lambda found: "]" if found[1] == "; " else "", text)
    return code([usage]), re.sub(r"  \[default: \(?(.*?)\)?\]", r" Default: \1.", text)


def commands_page() -> str:
    entries, users = {}, defaultdict(list)
    for name, command in commands():
        context = click.Context(command)
        usage = " ".join(["feedline", name, *command.collect_usage_pieces(context)[1:]])
        entries[name] = Entry(code([usage]), "", parse(command.help)[0], {})
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                users[flag_help(option, context)].append(name)

    shared: dict[str, dict[str, str]] = defaultdict(dict)
    for (flag, text), names in users.items():
        title = "all commands" if len(names) == len(entries) else code(names)
        (shared[title] if names[1:] else entries[names[0]].options)[flag] = text
    groups = [Entry(f"Flags of {title}", "", "", options) for title, options in shared.items()]
    return paragraphs("## Commands", *entries.values(), "## Shared flags", *groups)


def metrics_page() -> str:
    with (
        tempfile.TemporaryDirectory() as cache,
        fs.serve({"train": fs.Pipeline(fs.Mix([fs.Rows([{"x": 1}])] * 2))}, cache_dir=cache) as server,
        closing(HTTPConnection(server.http_url.removeprefix("http://"))) as connection,
    ):
        with feedline.connect(server.target) as client, suppress(feedline.InvalidRequestError):
            client.keys("train", [2])  # The series of refusals has no labels until a call has been refused.
        connection.request("GET", "/metrics")
        scraped = connection.getresponse().read().decode()

    series = {}
    for family in text_string_to_metric_families(scraped):
        if not family.name.endswith("_created"):
            labels = sorted({label for sample in family.samples for label in sample.labels} - {"pipeline", "le"})
            name = family.name + ("_total" if family.type == "counter" else "")
            series[code([f"{name}{{{','.join(labels)}}}" if labels else name])] = family.documentation
    return paragraphs("## Series", bullets(dict(sorted(series.items()))))


PAGES = {
    "pipeline": pipeline_page,
    "sources": sources_page,
    "steps": steps_page,
    "client": client_page,
    "commands": commands_page,
    "metrics": metrics_page,
}


@click.command(help=__doc__)
@click.option("--check", is_flag=True, help="Write nothing, and fail if a page is not current.")
def main(check: bool) -> None:
    differences: list[str] = []
    for name, generate in PAGES.items():
        page = ROOT / f"docs/reference/{name}.md"
        before = page.read_text(encoding="utf-8")
        after = f"{before.partition(MARK)[0]}{MARK}\n{generate()}\n"
        if check:
            differences += difflib.unified_diff(before.splitlines(), after.splitlines(), page.name, n=0, lineterm="")
        else:
            page.write_text(after, encoding="utf-8")
    if differences:
        sys.exit("\n".join([*differences, "The reference is not current: run `make reference`."]))


if __name__ == "__main__":
    main()
