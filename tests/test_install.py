"""Both installs, in new environments, at both ends of the ranges that their `pyproject.toml` states."""

import subprocess
import sys
import tomllib

import pytest

from tests.processes import run_python, server_process
from tests.requirements import ROOT, program, require, shared_data

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

OLDEST, NEWEST = "python3.11", "python3.14"  # The newest for which TensorFlow has a wheel. `.ci/run` installs it.
AT_EACH_END = [
    "tests/sources/test_every_source.py",
    # These use the libraries that only some files need.
    *("tests/kernels/test_heif.py", "tests/kernels/test_tiff.py", "tests/sources/text/test_encoding.py"),
]
TRAINER = """
import importlib.util, sys, feedline
assert not importlib.util.find_spec("tensorflow")
with feedline.connect(sys.argv[1]) as client:
    print(sum(len(labels) for images, labels in client.stream("train", batch_size=64)))
"""


def floors_of(project):
    """Pins each requirement to its floor, so that the install fails if one cannot be had together with the others."""
    stated = tomllib.loads((project / "pyproject.toml").read_text())
    needs = [*stated["build-system"]["requires"], *stated["project"]["dependencies"]]
    needs += stated["project"]["optional-dependencies"].get("storage", [])
    assert all(">=" in need for need in needs)
    return "\n".join(need.replace(">=", "==") for need in needs)


def environment(folder, python, *requirements, pins=""):
    (constraints := folder / "pins.txt").write_text(pins)
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", program(python), venv := folder / "venv"], check=True)
    options = ["--python", venv, "--upgrade", "--constraints", constraints, "--build-constraints", constraints]
    subprocess.run([*uv, "pip", "install", *options, *requirements], check=True)
    return venv / "bin"


@pytest.fixture(scope="module")
def bare_clients(tmp_path_factory):
    ends = (OLDEST, floors_of(ROOT / "client")), (NEWEST, "")
    return [environment(tmp_path_factory.mktemp("client"), python, ROOT / "client", pins=pins) for python, pins in ends]


@pytest.fixture(scope="module", params=[OLDEST, NEWEST])
def product(request, tmp_path_factory):
    """Built from the last commit, so that a file which was never added is missed."""
    require(program("git") and (ROOT / ".git").exists(), "needs a git checkout")
    requirements = f"feedline[storage] @ git+{ROOT.as_uri()}", "hypothesis", "psutil", "pytest", "pytest-timeout"
    pins = floors_of(ROOT) if request.param == OLDEST else ""
    return environment(tmp_path_factory.mktemp("product"), request.param, *requirements, pins=pins)


def test_every_kind_of_source_is_served(product):
    command = [product / "pytest", "-qx", "--tb=short", "-p", "no:cacheprovider", "-m", "not gpu", *AT_EACH_END]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_bare_client_reads_real_photos(product, bare_clients, tmp_path):
    with server_process(shared_data("photos/clothing"), command=[product / "feedline"], cwd=tmp_path) as server:
        assert "image kernel: native" in server.summary
        for client in bare_clients:
            assert run_python(TRAINER, server.target, python=client / "python", cwd=tmp_path) == "1000\n"
            for command in (["ls", server.target], ["peek", server.target, "train"], ["top", server.target]):
                assert "train" in subprocess.check_output([client / "feedline", *command], text=True)


def test_the_bare_client_says_that_it_cannot_serve(bare_clients, tmp_path):
    result = subprocess.run([bare_clients[0] / "feedline", "serve", "."], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, "only the client is installed" in result.stderr) == (2, True)
