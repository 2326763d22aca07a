"""The two installs, in new environments outside the checkout."""

import subprocess
import sys

import pytest

from tests.processes import run_python, server_process
from tests.requirements import ROOT, program, require, shared_data

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

TRAINER = """
import importlib.util, sys, feedline, google.protobuf
assert google.protobuf.__version__.startswith("4.25.") and not importlib.util.find_spec("tensorflow")
with feedline.connect(sys.argv[1]) as client:
    print(sum(len(labels) for images, labels in client.stream("train", batch_size=64)))
"""


def environment(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)
    return folder / "bin"


@pytest.fixture(scope="module")
def bare_client(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("client"), ROOT / "client", "protobuf==4.25.*", "grpcio==1.60.*")


def test_the_bare_client_reads_from_a_server_whose_wheel_was_built_from_git(bare_client, tmp_path):
    photos = shared_data("photos/clothing")
    require(program("git") and (ROOT / ".git").exists(), "needs a git checkout")

    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, f"git+{ROOT.as_uri()}"]
    subprocess.run(build, check=True)
    installed = environment(tmp_path / "server", *tmp_path.glob("*.whl"))
    with server_process(photos, command=[installed / "feedline"], cwd=tmp_path) as server:
        assert "image kernel: native" in server.summary
        assert run_python(TRAINER, server.target, python=bare_client / "python", cwd=tmp_path) == "1000\n"


def test_the_bare_client_says_that_it_cannot_serve(bare_client, tmp_path):
    result = subprocess.run([bare_client / "feedline", "serve", "."], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, "only the client is installed" in result.stderr) == (2, True)
