"""Choosing a device and launching on it. NVIDIA's bindings and NVRTC are real here, and the driver is driver.cpp."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import feedline
import feedline_server as fs
from feedline_server.host.devices import choosing
from feedline_server.host.devices.device import CPU, Device, Gpu
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.steps.batch.base import device_model
from tests.commands.test_commands import refusal_of_serve
from tests.folders import noise, save
from tests.processes import FEEDLINE, metric, run_python
from tests.requirements import ROOT, program, require

PRELUDE = """
import ctypes, gc, json, sys
import numpy as np
from feedline_server.host.devices.choosing import choose_gpus
driver = ctypes.CDLL("libcuda.so.1")
driver.bytes_on.restype, driver.is_pinned.restype = ctypes.c_size_t, ctypes.c_bool
HOST = -1
"""


@pytest.fixture(scope="module")
def with_gpus(tmp_path_factory):
    require(find_spec("cuda"), "needs NVIDIA's CUDA bindings: pip install '.[cuda13]', on Linux")
    library, source = tmp_path_factory.mktemp("driver") / "libcuda.so.1", Path(__file__).with_name("driver.cpp")
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'server/native'}"]
    subprocess.run([program("c++"), *flags, source, "-o", library], check=True)
    folder = shutil.copy(library, library.with_name("libnvidia-ml.so.1")).parent
    return lambda models: os.environ | {"LD_LIBRARY_PATH": str(folder), "MODELS": models}


def refusal(folder, *flags, **options):
    command = [*FEEDLINE, "serve", folder, "--port", "0", "--http-port", "0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False), ended.stderr
    return " ".join(ended.stderr.split())


def test_the_default_is_the_cpu_with_a_hint_where_there_is_a_gpu(serve, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_DRIVERS_GPUS", gpus := tmp_path / "gpus")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    server = serve(folder).server
    assert metric(server, "device_info", pipeline="train", device="cpu", model="CPU") == 1
    assert "--device gpu" not in server.summary
    (gpus / "0000:01:00.0").mkdir(parents=True)
    assert "--device gpu" in server.summary
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--device gpu" not in server.summary


def test_mistaken_settings_are_named(folder, monkeypatch):
    assert "expected numbers such as 0,1" in refusal_of_serve(folder, "--device", "gpu", "--gpus", "first")
    with pytest.raises(feedline.InvalidRequestError, match="need --device gpu"):
        fs.serve(folder, gpu_memory=4096)
    with pytest.raises(feedline.InvalidRequestError, match="unknown device"):
        fs.serve(folder, device="cuda")
    monkeypatch.setitem(sys.modules, "feedline_server.host.devices.cuda", None)
    monkeypatch.delattr("feedline_server.host.devices.cuda", raising=False)
    with pytest.raises(feedline.FeedlineError, match=r"pip install '\.\[cuda12\]'|needs Linux"):
        fs.serve(folder, device="gpu")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("models", "flags", "words"),
    [
        ("", [], "CUDA_ERROR_NO_DEVICE"),
        ("A", ["--gpus", "0,1"], "no GPU 1, only GPU 0 (Model A)"),
        ("A", ["--gpu-memory", "1500", "--threads", "2", "--processes", "2"], "1,500 MiB for 2"),
        ("A", ["--kernel", "native"], "runs only on the CPU"),
        ("O", [], "architecture is sm_30"),
        ("AX", ["--gpus", "all"], "GPU 1 (Model X) cannot be used: in the self-test"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_server_with_the_reason(with_gpus, folder, models, flags, words):
    assert words in refusal(folder, "--device", "gpu", *flags, env=with_gpus(models))


@pytest.mark.heavy
def test_a_gpu_that_is_full_stops_the_server_at_its_start(with_gpus, folder):
    assert "run out of memory" in refusal(folder, "--device", "gpu", env=with_gpus("A") | {"FULL": "1"})


@pytest.mark.heavy
def test_the_memory_is_divided_and_reported(with_gpus):
    code = """
from feedline_server.server.series import device_series
device = choose_gpus("all", 9216, 2)
series = [sample[:3] for family in device_series(device, "cuda", ["train"]) for sample in family.samples]
print(json.dumps([device.decoder_memory >> 20, device.tensorflow_memory >> 20, series]))
"""
    decoder, tensorflow, series = json.loads(run_python(PRELUDE + code, env=with_gpus("AA")))
    assert (decoder, tensorflow) == (2048, 2048)
    assert series[0] == [
        "feedline_device_info",
        {"pipeline": "train", "device": "gpu", "model": "Model A", "kernel": "cuda"},
        1,
    ]
    assert [(name.split("_")[3], labels["gpu"], value) for name, labels, value in series[1:]] == [
        ("used", "0", 1234),  # The driver does not tell of the other one.
        *[("capacity", gpu, 16 << 30) for gpu in "01"],
        *[("limit", gpu, 9216 << 20) for gpu in "01"],
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(("memory", "taken"), [(1024, 256), (None, 512)])
def test_gpus_of_any_models_take_turns_within_their_memory_and_give_it_back(with_gpus, tmp_path, memory, taken):
    for number in range(40):
        save(tmp_path / f"{number}.jpg", noise(50, 60, number))
    code = f"""
import feedline, feedline_server as fs
def epoch(**settings):
    with fs.serve(sys.argv[1], threads=8, **settings) as server, feedline.connect(server.target) as client:
        before = [driver.launches_on(gpu) for gpu in range(3)]
        pixels = np.concatenate([batch.features for batch in client.stream(batch_size=8)])
        return pixels, [(driver.launches_on(gpu) > before[gpu], driver.bytes_on(gpu) >> 20) for gpu in range(3)]
pixels, uses = epoch(device="gpu", gpus=[0, 2], gpu_memory={memory})
assert np.array_equal(pixels, epoch()[0])
gc.collect()
print(json.dumps([uses, [driver.bytes_on(place) for place in (HOST, 0, 2)]]))
"""
    uses, kept = json.loads(run_python(PRELUDE + code, tmp_path, env=with_gpus("AAN")))
    assert (uses, kept) == ([[True, taken], [False, 0], [True, taken]], [0, 0, 0])


@pytest.mark.heavy
def test_pinned_memory_is_used_again_but_not_while_any_view_of_it_lives(with_gpus):
    code = """
from feedline_server.kernels.cuda.pinned import PinnedPool
empty = PinnedPool(choose_gpus(None, None, 1).gpus[0]).empty
batch = empty((64, 224, 224, 3))
address, view = batch.ctypes.data, memoryview(batch[3:5].reshape(-1))
assert driver.is_pinned(ctypes.c_void_p(address), ctypes.c_size_t(batch.nbytes))
del batch
assert empty((64, 224, 224, 3)).ctypes.data != address
del view
assert empty((63, 224, 224, 3)).ctypes.data == address
for mib in range(1, 100):
    empty((mib << 20,))
print(driver.bytes_on(HOST) >> 20)
"""
    assert 100 < int(run_python(PRELUDE + code, env=with_gpus("A"))) < 128 + 112


class TensorFlowWithGpus:
    """As much of tf.config as choosing GPUs takes."""

    def __init__(self, count):
        import tensorflow as tf

        self.config, self.LogicalDeviceConfiguration = self, tf.config.LogicalDeviceConfiguration
        self.found = self.visible = [f"GPU:{number}" for number in range(count)]
        self.limits = {}

    def list_physical_devices(self, kind):
        return self.found

    def get_visible_devices(self, kind):
        return self.visible

    def set_visible_devices(self, devices, kind):
        self.visible = devices

    def set_logical_device_configuration(self, device, shares):
        (self.limits[device],) = (share.memory_limit for share in shares)


def test_tensorflow_gets_its_share_of_the_chosen_gpus_and_no_other(monkeypatch):
    from feedline_server.host import tensorflow

    device = Device(tuple(Gpu(number, "A", "", 0, 90) for number in (1, 3)), tensorflow_memory=700 << 20)
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    import_tensorflow()
    tensorflow.confine(device)  # The real one, which has no GPU or has been started.
    monkeypatch.setattr(tensorflow, "on_import", lambda set_up: set_up(tf))
    monkeypatch.setattr(tensorflow, "import_tensorflow", lambda: tf)
    tf = TensorFlowWithGpus(4)
    tensorflow.confine(device)
    assert (tf.limits, tensorflow.places_on(device)) == ({"GPU:1": 700, "GPU:3": 700}, ["/GPU:0", "/GPU:1"])
    tf = TensorFlowWithGpus(0)
    with pytest.raises(fs.PipelineError, match=r"does not see GPU 1.*`gpu` extra"):
        tensorflow.places_on(device)
    with pytest.raises(fs.PipelineError, match="A and B round differently"):
        tensorflow.places_on(Device((Gpu(0, "A", "", 0, 90), Gpu(1, "B", "", 0, 90))))


def test_tensorflow_is_set_up_once_a_pipeline_file_imports_it(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import configparser as config")
    code = """
import sys
from feedline_server.host.tensorflow import on_import, set_up_tensorflow
set_up_tensorflow("cpu")
on_import(lambda tf: print(tf.config.__name__))
print("tensorflow" in sys.modules)
import tensorflow
"""
    assert run_python(code, cwd=tmp_path) == "False\nconfigparser\n"


def test_the_device_counts_in_the_fingerprint_only_for_a_batch_map():
    gpu, batch_map = Device((Gpu(0, "A", "", 0, 90),)), fs.BatchMap(lambda features, labels: (features, labels))
    assert [device_model(steps, gpu) for steps in ([fs.MixUp()], [fs.MixUp(), batch_map])] == [CPU.model, "A"]
