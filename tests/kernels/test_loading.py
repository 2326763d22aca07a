import os
import subprocess
import sys
import tomllib
import zipfile

import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.kernels.loading import load_kernel
from tests.requirements import ROOT, program


def python(code, *options, **arguments):
    result = subprocess.run([sys.executable, *options, "-c", code], capture_output=True, text=True, **arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_native_kernel_is_the_default_and_needs_no_tensorflow(extension):
    code = "import sys, feedline_server.kernels.loading as k; print(k.load_kernel().name, 'tensorflow' in sys.modules)"
    assert python(code) == "native False\n"


def test_a_missing_native_kernel_is_a_warning_unless_it_was_asked_for(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "feedline_server.kernels._native", None)
    assert load_kernel().name == "reference"
    (record,) = [record for record in caplog.records if record.name == "feedline"]
    assert record.levelname == "WARNING"
    for words in "SLOWER", "apt install", "dnf install", "brew install", "--force-reinstall":
        assert words in record.getMessage()
    with pytest.raises(PipelineError, match=r"(?s)not available.*apt install"):
        load_kernel("native")


def test_an_unknown_kernel_is_refused():
    with pytest.raises(PipelineError, match='unknown image kernel "gpu"'):
        load_kernel("gpu")


# -S keeps an editable install's import hook from answering in the wheel's place.
LOAD_FROM_WHEEL = """
import sys
sys.path[:0] = {path!r}
from feedline_server.core.errors import PipelineError
from feedline_server.kernels.loading import load_kernel
try:
    print(load_kernel("native").name)
except PipelineError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def build_tools(tmp_path_factory):
    """The environment of a build, whose tools are installed once and not for each wheel."""
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    folder = tmp_path_factory.mktemp("tools")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", folder, *tools, "cmake", "ninja"], check=True
    )
    return os.environ | {"PYTHONPATH": str(folder), "PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("environment", "outcome"),
    [
        ({"CXX": "false"}, "no working C++ compiler"),
        ({"CMAKE_ARGS": "-DPython_INCLUDE_DIR={folder}/absent"}, "Python's headers were not found"),
        ({"CMAKE_ARGS": "-DCMAKE_TOOLCHAIN_FILE={folder}/no_jpeg.cmake"}, "headers and library were not found"),
        ({"CMAKE_ARGS": "-DJPEG_INCLUDE_DIR={folder}/plain"}, "is not libjpeg-turbo"),
        ({"CXXFLAGS": "-Dkept=1"}, "it did not compile"),
    ],
    ids=["no compiler", "no Python headers", "no libjpeg", "plain libjpeg", "compile error"],
)
def test_a_wheel_builds_whatever_is_missing_and_knows_what_it_was(build_tools, environment, outcome, tmp_path):
    program("c++")
    (tmp_path / "no_jpeg.cmake").write_text("set(CMAKE_DISABLE_FIND_PACKAGE_JPEG ON)\n")
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/jpeglib.h").write_text("#define JPEG_LIB_VERSION 90\n")
    environment = {name: value.format(folder=tmp_path) for name, value in environment.items()}

    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT]
    build = subprocess.run(command, env=build_tools | environment, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert outcome in python(LOAD_FROM_WHEEL.format(path=[str(tmp_path / "site"), *sys.path]), "-S", cwd=tmp_path)
