import re

from tests.requirements import ROOT


def run_section(heading, page, target="", **names):
    """Runs the first Python block under a heading of the manual, and gives its names."""
    text = (ROOT / f"docs/{page}.md").read_text()
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", text, re.DOTALL)[1]
    exec(code.replace("localhost:50051", target), names)
    return names
