"""list-extra.py EXTRA: prints what Feedline requires with that extra, so that pip need not build Feedline again."""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["project"]


def requirements(extra: str) -> Iterator[str]:
    for need in PROJECT["optional-dependencies"][extra]:
        if others := re.fullmatch(r"feedline\[(.*)\]", need):
            for other in others[1].split(","):
                yield from requirements(other)
        else:
            yield need


if __name__ == "__main__":
    print(*PROJECT["dependencies"], *requirements(sys.argv[1]), sep="\n")
