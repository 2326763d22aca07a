"""Choosing a device. NVIDIA's bindings are real here, and the driver under them is driver.c."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import feedline
import feedline_server as fs
from feedline_server.devices import choosing, self_test
from feedline_server.devices.device import CPU
from feedline_server.errors import DeviceError
from tests.processes import FEEDLINE, metric, run_python, server_process
from tests.requirements import program, require_dali

CHOOSE = "from feedline_server.devices.choosing import choose_gpus\n"


@pytest.fixture(scope="module")
def with_gpus(tmp_path_factory):
    require_dali()
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = Path(__file__).with_name("driver.c")
        subprocess.run(
            [program("cc"), "-shared", "-fPIC", source, f"-Wl,-soname,{name}", "-o", folder / name], check=True
        )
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
    with pytest.raises(feedline.InvalidRequestError, match="need --device gpu"):
        fs.serve(folder, gpu_memory=4096)
    with pytest.raises(feedline.InvalidRequestError, match="unknown device"):
        fs.serve(folder, device="cuda")
    monkeypatch.setattr(choosing, "find_spec", lambda name: None)
    with pytest.raises(feedline.FeedlineError, match=r"pip install '\.\[gpu\]'|needs Linux"):
        fs.serve(folder, device="gpu")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("kill -SEGV $$", "crashed with SIGSEGV"),
        ("echo no nvJPEG; exit 1", "no nvJPEG"),
        ("exec sleep 9", "did not finish"),
    ],
)
def test_a_self_test_that_crashes_or_hangs_is_a_reason(tmp_path, monkeypatch, script, reason):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(self_test, "_SECONDS", 0.3 if "sleep" in script else 60)
    with pytest.raises(DeviceError, match=f"self-test.*{reason}.*--device cpu"):
        self_test.tested(CPU)


def test_where_only_windows_fail_whole_pictures_are_decoded(monkeypatch, caplog):
    def run(device):
        if device.windowed:
            raise DeviceError("it crashed")

    monkeypatch.setattr(self_test, "_run_apart", run)
    assert (self_test.tested(CPU).windowed, "it crashed" in caplog.text) == (False, True)


@pytest.mark.heavy
def test_the_self_test_passes_on_the_cpu_form_and_the_command_serves_it(folder):
    require_dali()
    assert self_test.tested(CPU) == CPU
    with server_process(folder, "--kernel", "dali") as server, feedline.connect(server.target) as client:
        assert ("dali on CPU" in server.summary, client.peek().valid.all()) == (True, True)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("models", "flags", "words"),
    [
        ("", [], "CUDA_ERROR_NO_DEVICE"),
        ("A", ["--gpus", "0,1"], "no GPU 1, only GPU 0 (Model A)"),
        ("A", ["--gpus", "first"], "expected numbers such as 0,1"),
        ("AB", ["--gpus", "all"], "one model"),
        ("A", ["--gpu-memory", "3000", "--threads", "2", "--processes", "2"], "3,000 MiB for 2"),
        ("AA", ["--gpus", "1"], "the self-test on GPU 1 (Model A) failed"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_server_with_the_reason(with_gpus, folder, models, flags, words):
    assert words in refusal(folder, "--device", "gpu", *flags, env=with_gpus(models))


@pytest.mark.heavy
def test_the_memory_is_divided_and_reported(with_gpus):
    code = """
import json
from feedline_server.devices.series import DeviceSeries
device = choose_gpus("all", 9216, 2, hardware_decoder=False)
series = [sample[:3] for family in DeviceSeries(device, "dali", ["train"]).collect() for sample in family.samples]
print(json.dumps([device.decoder_memory >> 20, device.tensorflow_memory >> 20, series]))
"""
    decoder, tensorflow, series = json.loads(run_python(CHOOSE + code, env=with_gpus("AA")))
    assert (decoder, tensorflow) == (3072, 1024)
    assert series[0] == [
        "feedline_device_info",
        {"pipeline": "train", "device": "gpu", "model": "Model A", "kernel": "dali"},
        1,
    ]
    assert [(name.split("_")[3], labels["gpu"], value) for name, labels, value in series[1:]] == [
        ("used", "0", 1234),  # The driver does not tell of the other one.
        *[("capacity", gpu, 16 << 30) for gpu in "01"],
        *[("limit", gpu, 9216 << 20) for gpu in "01"],
    ]


@pytest.mark.heavy
def test_results_are_copied_into_pinned_memory_that_grows(with_gpus):
    code = """
import ctypes, pytest
from feedline_server.devices import cuda
(gpu,) = cuda.find_gpus()
pinned = cuda.PinnedMemory(gpu)
for content in (b"some", b"more than before", b"less"):
    source = ctypes.create_string_buffer(content)
    assert ctypes.string_at(pinned.copy_from(ctypes.addressof(source), len(content)), len(content)) == content
with pytest.raises(Exception, match="run out of memory"):
    pinned.copy_from(1, 1 << 40)
pinned.free()
print(cuda.free_memory(gpu))
"""
    assert run_python(code, env=with_gpus("A")) == "5\n"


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
    from feedline_server.devices import tensorflow
    from feedline_server.devices.device import Device, Gpu

    device = Device(tuple(Gpu(number, "A", "", 0) for number in (1, 3)), tensorflow_memory=700 << 20)
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    tensorflow.confine(device)  # The real one, which has no GPU or has been started.
    monkeypatch.setattr(tensorflow, "import_tensorflow", lambda: tf)
    tf = TensorFlowWithGpus(4)
    tensorflow.confine(device)
    assert (tf.limits, tensorflow.places_on(device)) == ({"GPU:1": 700, "GPU:3": 700}, ["/GPU:0", "/GPU:1"])
    tf = TensorFlowWithGpus(0)
    with pytest.raises(fs.PipelineError, match=r"does not see GPU 1.*`gpu` extra"):
        tensorflow.places_on(device)
