"""Things that some tests need from outside the project. Where one is absent they skip, except in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    require(path.exists(), f"needs the sample data at ../shared/data/{name}")
    return path


def program(name):
    path = shutil.which(name)
    require(path, f"needs {name} on PATH")
    return path
