import importlib
import importlib.util

import pytest

from feedline_server.devices.choosing import choose_gpus
from feedline_server.devices.self_test import tested
from feedline_server.kernels import load_kernel
from tests.requirements import require, require_dali


@pytest.fixture(scope="session")
def extension():
    name = "feedline_server.kernels._native"
    require(importlib.util.find_spec(name), "needs the native kernel: see docs/images.md")
    return importlib.import_module(name)


@pytest.fixture(scope="session")
def native(extension):
    return load_kernel("native")


@pytest.fixture(scope="session")
def reference():
    return load_kernel("reference")


@pytest.fixture(scope="session")
def dali(native):
    require_dali()
    return load_kernel("dali", threads=2)


@pytest.fixture(scope="session")
def gpu(native):
    return load_kernel("dali", tested(choose_gpus(None, None, 1, hardware_decoder=False)), threads=4)


@pytest.fixture(scope="session")
def gpu_with_hardware_decoder(native):
    return load_kernel("dali", tested(choose_gpus(None, None, 1, hardware_decoder=True)), threads=4)


@pytest.fixture(
    scope="session",
    params=[
        "native",
        "reference",
        pytest.param("dali", marks=pytest.mark.heavy),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def kernel(request):
    return request.getfixturevalue(request.param)
