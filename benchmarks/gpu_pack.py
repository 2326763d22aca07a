"""Packs what `make gpu-check` needs beyond a checkout, for a Linux machine that has no network.

That is Feedline's libraries but for TensorFlow, PyAV, NumPy and the readers of TIFF and HEIC; the tests' tools; this
machine's libjpeg-turbo; and as many photos as then fit.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import click

from benchmarks import photos

_PACK = Path("out/gpu-pack")
_MOST_BYTES = 58_000_000
_LEFT_OUT = re.compile(r"(av|imagecodecs|numpy|pi.heif|tensorflow|tifffile)\b|.*extra ==")
_TOOLS = ["hypothesis", "nanobind", "psutil", "pytest", "pytest-timeout"]
# PyArrow alone would fill the pack, and it loads these parts only when they are used.
_UNUSED = [f"pyarrow/{part}" for part in ["*flight*", "*azure*", "*gcs*", "*s3*", "include", "src", "tests"]]
_UNUSED += ["hf_xet*"]  # It only downloads.


def _add_python_packages(site: Path, python: str, cuda: str) -> None:
    feedline = distribution("feedline")
    needs = feedline.requires or []
    wanted = [need for need in needs if not _LEFT_OUT.match(need)] + _TOOLS
    wanted += [need.partition(";")[0] for need in needs if need.startswith("cuda-bindings") and f"cuda{cuda}" in need]
    platforms = [f"--platform=manylinux{tag}_{platform.machine()}" for tag in ("_2_28", "_2_24", "_2_17", "2014")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", *platforms]
    subprocess.run([*pip, f"--python-version={python}", f"--target={site}", *wanted], check=True)
    for path in [path for pattern in _UNUSED for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (info := site / f"feedline-{feedline.version}.dist-info").mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (info / name).write_text(feedline.read_text(name) or "")


def _add_libjpeg(folder: Path) -> None:
    def compiler(*arguments: str) -> str:
        source = "#include <cstdio>\n#include <jpeglib.h>\n#include <jerror.h>\n"
        return subprocess.check_output(["c++", *arguments], input=source, text=True)

    folder.mkdir()
    for header in re.findall(r"\S+/j\w+\.h", compiler("-M", "-x", "c++", "-")):
        shutil.copy(header, folder)
    library = Path(compiler("-print-file-name=libjpeg.so").strip()).resolve()
    shutil.copy(library, folder / "libjpeg.so")
    (folder / ".".join(library.name.split(".")[:3])).symlink_to("libjpeg.so")  # Its soname, such as libjpeg.so.62.


def _add_photos(folder: Path, source: Path, room: int) -> None:
    paths = photos.jpegs(source)
    count = room * len(paths) // sum(path.stat().st_size for path in paths)
    for number, path in enumerate(photos.pick(source, count)):
        if (room := room - path.stat().st_size) < 0:
            break
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name / f"{number}.jpg")


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--python", default="3.12", show_default=True, help="The version of that machine's Python.")
@click.option("--cuda", type=click.Choice(["12", "13"]), default="13", show_default=True, help="That of its PyTorch.")
def main(data: Path | None, python: str, cuda: str) -> None:
    shutil.rmtree(_PACK, ignore_errors=True)
    _PACK.mkdir(parents=True)
    archive = _PACK / f"libraries-{python}.tar.xz"
    with tempfile.TemporaryDirectory() as scratch:
        _add_python_packages(Path(scratch, "site"), python, cuda)
        _add_libjpeg(Path(scratch, "jpeg"))
        subprocess.run(["tar", "-c", "-I", "xz -T0 --x86 --lzma2", "-f", archive, "-C", scratch, "."], check=True)
    _add_photos(_PACK / "photos", photos.photo_folder(data), _MOST_BYTES - archive.stat().st_size)
    size = sum(path.stat().st_size for path in _PACK.rglob("*") if path.is_file())
    print(f"{_PACK} has {size / 1e6:.1f} MB, with {photos.describe(_PACK / 'photos')}.")


if __name__ == "__main__":
    main()
