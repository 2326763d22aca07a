"""Prints what a project and some of its extras require, so that pip can install that without the project.

python requirements.py pyproject.toml [EXTRA...]
"""

import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def required_by(extras: Iterable[str], project: dict[str, Any]) -> Iterator[str]:
    known = project["optional-dependencies"]
    for extra in extras:
        if extra not in known:
            sys.exit(f"There is no extra {extra!r}. DEVICE is cpu or gpu, and EXTRAS are of: {' '.join(known)}")
        for requirement in known[extra]:
            # An extra may require `feedline[other]`, for which pip would fetch a package named feedline.
            if own := re.fullmatch(rf"{project['name']}\[(.*)\]", requirement):
                yield from required_by(own[1].replace(",", " ").split(), project)
            else:
                yield requirement


if __name__ == "__main__":
    project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
    print(*project["dependencies"], *required_by(sys.argv[2:], project), sep="\n")
