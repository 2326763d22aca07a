import importlib
import importlib.util

import pytest

from feedline_server.host.devices.choosing import choose_gpus
from feedline_server.kernels.loading import load_kernel
from tests.requirements import require


@pytest.fixture(scope="session")
def extension():
    name = "feedline_server.kernels._native"
    require(importlib.util.find_spec(name), "needs the native kernel: see docs/guides/images.md")
    return importlib.import_module(name)


@pytest.fixture(scope="session")
def native(extension):
    return load_kernel("native")


@pytest.fixture(scope="session")
def reference():
    return load_kernel("reference")


@pytest.fixture(scope="session")
def cuda(native):
    return load_kernel("cuda", threads=2)


@pytest.fixture(scope="session")
def gpu(native):
    return load_kernel("cuda", choose_gpus(None, None, 1), threads=4)


@pytest.fixture(scope="session", params=["native", "reference", "cuda", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel(request):
    return request.getfixturevalue(request.param)
