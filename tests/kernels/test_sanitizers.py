import itertools
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.kernels.pictures import encode, exif, jpeg, photo
from tests.requirements import ROOT, program

ROUNDS = 5_000


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_damaged_jpegs_damaged_indexes_and_wild_passes_under_sanitizers(extension, tmp_path):
    """CXXFLAGS and LDFLAGS can point this at another libjpeg-turbo."""
    native = ROOT / "server/native"
    sources = [path for path in sorted(native.glob("*.cpp")) if not path.name.endswith("module.cpp")]
    flags = ["-std=c++17", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{native}"]
    flags += ["-D_GLIBCXX_ASSERTIONS", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    libraries = [*shlex.split(os.environ.get("LDFLAGS", "")), "-ljpeg"]
    fuzzer = tmp_path / "fuzz"
    subprocess.run(
        [program("c++"), *flags, Path(__file__).with_name("fuzz.cpp"), *sources, *libraries, "-o", fuzzer], check=True
    )

    samplings = [None, (1, 1), (2, 1), (1, 2), (2, 2), (4, 1)]
    kinds = [
        {},
        {"quality": 100},
        {"quality": 20, "optimize": True},
        {"restart_marker_blocks": 2},
        {"restart_marker_blocks": 10, "optimize": True},
        {"progressive": True},
        {"progressive": True, "quality": 98},
    ]
    files = [jpeg(33, 90, sampling, **kind) for sampling, kind in itertools.product(samplings, kinds)]
    files += [jpeg(1, 1), jpeg(30, 50, exif=exif(6)), encode(Image.fromarray(photo(20, 20)).convert("CMYK"), "JPEG")]
    paths = [tmp_path / f"{i}.jpg" for i in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)

    environment = os.environ | {"ASAN_OPTIONS": "hard_rss_limit_mb=2048"}
    result = subprocess.run([fuzzer, "1", str(ROUNDS), *paths], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    accepted, by_device_code, progressive = map(int, result.stdout.split())
    assert 0.2 < accepted / ROUNDS < 0.8  # Both verdicts were put to the test.
    assert by_device_code > accepted / 2
    assert progressive > accepted / 10  # Not all of them were left to libjpeg.
