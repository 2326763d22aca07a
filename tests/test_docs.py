"""The manual's examples run, its links lead somewhere, and it leaves nothing out."""

import dataclasses
import re

import click
import pytest
import yaml

import feedline_server as fs
from feedline._cli import main
from feedline_server.pipelines.loading import load
from feedline_server.sources import Source
from feedline_server.steps import Step
from feedline_server.steps.batch import BatchStep
from tests.folders import numbered_folder, save
from tests.requirements import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def first_block(page, language):
    return blocks(page, language)[0]


@pytest.mark.parametrize("page", ["README.md", "docs/client.md", "docs/pipelines.md"])
def test_the_first_python_example_runs_against_the_first_pipeline_file(page, serve, tmp_path, monkeypatch):
    for split in ("train", "validation"):
        numbered_folder(tmp_path / "photos" / split, 6)
    (tmp_path / "pipelines.yaml").write_text(first_block("docs/pipelines.md", "yaml"))
    monkeypatch.chdir(tmp_path)
    target, names = serve("pipelines.yaml").server.target, {"__name__": "__main__"}
    exec(first_block(page, "python").replace("localhost:50051", target), names)
    assert names["images"].shape == (6, 224, 224, 3) if "images" in names else names["server"].target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_pipeline_in_yaml_is_valid(page, tmp_path):
    """A block is a whole file, a part of one pipeline, or sources to choose from, one to a line."""
    for block in blocks(page, "yaml"):
        if re.match(r"[a-z]+[A-Z]", block):  # Kubernetes spells its keys so, and a pipeline never does.
            continue
        for text in block.splitlines() if block.count("\nsource:") > 1 else [block]:
            if "pipelines" not in (given := yaml.safe_load(text)):
                text = yaml.dump({"pipelines": {"train": {"source": {"type": "image_folder", "path": "x"}, **given}}})
            (path := tmp_path / "pipelines.yaml").write_text(text)
            assert load(path).definitions


def test_the_manuals_yaml_for_masks_and_for_fitted_steps_is_served(serve, tmp_path):
    save(tmp_path / "scenes/images/1.jpg")
    save(tmp_path / "scenes/masks/1_mask.png")
    (tmp_path / "people.csv").write_text("age,city,label\n" + "30,Oslo,a\n50,Lima,b\n" * 40)
    for page, name, shape in [("sources", "segments", (1, 256, 256, 3)), ("steps", "test", (1, 2))]:
        (path := tmp_path / f"{page}.yaml").write_text(first_block(f"docs/{page}.md", "yaml"))
        assert serve(path).peek(name, 1).features.shape == shape


def test_the_manuals_own_code_is_served(serve, tmp_path):
    (path := tmp_path / "pipelines.py").write_text(first_block("docs/code.md", "python"))
    (signal, about), labels = next(serve(path).stream(batch_size=10, shuffle=False))
    assert (signal.shape, about["start"].tolist(), labels.shape) == ((7, 4), [0, 2, 0, 2, 3, 4, 5], (7, 1))


def test_the_manuals_batch_step_and_rows_are_served(serve, tmp_path):
    numbered_folder(tmp_path / "photos/train", 6)
    (path := tmp_path / "pipelines.py").write_text(blocks("docs/code.md", "python")[1])
    images, labels = serve(path).peek(batch_size=2)
    assert (images.dtype, labels.shape) == ("float32", (2, 10))
    rows = eval(first_block("docs/tables.md", "python"), {"fs": fs})
    assert serve(fs.Pipeline(rows)).peek().features["x"].tolist() == [[0.5, 1.5], [2.5, 3.5]]


def test_the_how_tos_quote_their_examples():
    page = (ROOT / "docs/how-to.md").read_text()
    quotes = re.findall(r"\]\(\.\./(examples/\w+\.py)\).*?```python\n(.*?)```", page, re.DOTALL)
    assert len(quotes) == 4
    for path, code in quotes:
        assert all(line.strip() in (ROOT / path).read_text() for line in code.splitlines())


def words_in_code(*pages):
    spans = re.findall(r"```.*?```|`[^`]+`", "".join((ROOT / page).read_text() for page in pages), re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def names_under(command):
    yield from (flag for option in command.params if isinstance(option, click.Option) for flag in option.opts)
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield name
        yield from names_under(command.get_command(context, name))


def test_every_command_and_flag_is_on_its_page():
    names = set(names_under(main))
    assert {"serve", "--dry-run"} <= names
    assert not names - words_in_code("docs/commands.md")


def test_every_source_and_step_is_on_its_page():
    public = [value for value in map(vars(fs).get, fs.__all__) if isinstance(value, type)]
    for page, bases in [("docs/sources.md", Source), ("docs/steps.md", Step | BatchStep)]:
        words, classes = words_in_code(page), [cls for cls in public if issubclass(cls, bases)]
        assert classes
        assert not [cls for cls in classes if words.isdisjoint([cls.__name__, getattr(cls, "name", None)])]


def test_every_option_is_in_the_manual():
    assert not {field.name for field in dataclasses.fields(fs.Pipeline)} - words_in_code("docs/pipelines.md")
    definitions = filter(dataclasses.is_dataclass, map(vars(fs).get, fs.__all__))
    assert not {field.name for cls in definitions for field in dataclasses.fields(cls)} - words_in_code(*PAGES)
