"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.folders import numbered_folder
from tests.requirements import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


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
