"""Servers with the CUDA kernel, as it is built for the CPU and on a GPU, beside servers without it."""

import io
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import feedline
import feedline_server as fs
from feedline_server.core.errors import DeviceError
from feedline_server.kernels.cuda.kernel import LoopStream
from tests.kernels.pictures import encode, exif, photo
from tests.processes import metric, run_python, server_process
from tests.requirements import require

pytestmark = pytest.mark.usefixtures("photos")
SERVERS = [
    pytest.param({"kernel": "cuda"}, id="cuda"),
    pytest.param({"device": "gpu"}, id="gpu", marks=pytest.mark.gpu),
]
RECIPES = {
    "train": [fs.RandomResizedCrop(96), fs.RandomFlip()],
    "validation": [fs.Resize(short_side=110), fs.CenterCrop(96)],
    "scaled": [fs.DecodeImage(scaled=True), fs.Resize(30, interpolation="bicubic")],
    "augmented": [fs.RandomResizedCrop(96), fs.RandAugment(), fs.RandomErasing()],
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "photos"
    require(find_spec("feedline_server.kernels._native"), "needs the native kernel: see docs/guides/images.md")
    for number in range(90):
        (path := folder / f"{number % 3}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(photo(100 + number, 170 - number, number), "JPEG", subsampling=number % 3, quality=95))
    return folder


def assert_same_batches(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.ids.tolist(), one.errors) == (other.ids.tolist(), other.errors)
        np.testing.assert_array_equal(one.features, other.features)


@pytest.mark.parametrize("settings", SERVERS)
def test_the_batches_and_fingerprints_are_those_of_a_server_without_a_gpu(serve, photos, settings):
    pipelines = {name: fs.Pipeline(fs.ImageFolder(photos), steps) for name, steps in RECIPES.items()}
    pipelines["mixed"] = fs.Pipeline(fs.ImageFolder(photos), RECIPES["train"], batch_steps=[fs.MixUp()])
    ours, theirs = serve(pipelines, **settings), serve(pipelines)
    assert ours.pipelines() == theirs.pipelines()
    for name in pipelines:
        # All are held at once, so a batch whose memory had been used again would show.
        assert_same_batches(*([*each.stream(name, batch_size=70, epochs=2)] for each in (ours, theirs)))
    device = settings.get("device", "cpu")
    assert metric(ours.server, "device_info", pipeline="train", device=device, kernel="cuda") == 1
    if device == "gpu":
        assert 0 < metric(ours.server, "gpu_memory_used_bytes") < metric(ours.server, "gpu_memory_capacity_bytes")


@pytest.mark.parametrize("settings", SERVERS)
def test_servers_with_and_without_a_gpu_share_a_stream(serve, photos, settings):
    pipeline = fs.Pipeline(fs.ImageFolder(photos), RECIPES["train"])
    clients = serve(pipeline, **settings), serve(pipeline)
    with feedline.connect([client.server.target for client in clients]) as both:
        shared = list(both.stream(batch_size=5, epochs=4))
    assert all(metric(client.server, "batches_total") > 0 for client in clients)
    assert_same_batches(shared, clients[1].stream(batch_size=5, epochs=4))


@pytest.mark.parametrize("settings", SERVERS)
@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_a_folder_of_every_kind_of_file_is_served_as_by_the_cpu(serve, tmp_path, settings):
    pixels = photo(80, 100)
    picture, whole = Image.fromarray(pixels), encode(pixels, "JPEG")
    good = {f"turned-{n}.jpg": encode(pixels, "JPEG", exif=exif(n)) for n in range(1, 9)}
    good |= {f"{mode}.png": encode(picture.convert(mode), "PNG") for mode in ("L", "P", "1")}
    good |= {f"{mode}.jpg": encode(picture.convert(mode), "JPEG") for mode in ("L", "CMYK")}
    good |= {f"{format}.jpg": encode(pixels, format) for format in ("PNG", "WEBP", "BMP", "TIFF")}
    picture.save(animation := io.BytesIO(), "GIF", save_all=True, append_images=[picture.rotate(90)])
    good |= {
        "deep.png": encode(pixels[..., 0].astype(np.uint16) * 257, "PNG"),
        "animation.gif": animation.getvalue(),
        "progressive.jpg": encode(pixels, "JPEG", progressive=True),
        "small.jpg": encode(pixels[:9, :20], "JPEG"),
        "stray bytes.jpg": whole.replace(b"\xff\xc4", b"junk\xff\xc4", 1),
        "trailer.jpg": whole + b"more",
    }
    at = whole.index(b"\xff\xc0") + 5
    bad = {"empty.jpg": b"", "text.jpg": b"<html>", "cut.jpg": whole[:-200], "closed.jpg": whole[:-200] + b"\xff\xd9"}
    bad["huge.jpg"] = whole[:at] + b"\xff" * 4 + whole[at + 4 :]
    (folder := tmp_path / "kinds").mkdir()
    for name, content in (good | bad).items():
        (folder / name).write_bytes(content)

    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(48), fs.Resize(32)], max_bad_fraction=1)
    ours = list(serve(pipeline, **settings).stream(batch_size=64, epochs=3))
    assert_same_batches(ours, serve(pipeline).stream(batch_size=64, epochs=3))
    assert ({error.key for error in ours[0].errors}, ours[0].valid.sum()) == (set(bad), len(good))


@pytest.mark.parametrize(
    "flags", [["--kernel", "cuda"], pytest.param(["--device", "gpu"], marks=pytest.mark.gpu)], ids=["cuda", "gpu"]
)
@pytest.mark.heavy
def test_the_command_serves_photos_in_several_processes_without_tensorflow(serve, photos, tmp_path, monkeypatch, flags):
    expected = list(serve(photos).stream(batch_size=32))
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with server_process(photos, *flags, "--threads", 2, "--processes", 2) as server:
        assert "image kernel: cuda" in server.summary
        with feedline.connect(server.target) as client:
            assert_same_batches(client.stream(batch_size=32), expected)


def test_a_failure_of_the_gpu_reaches_the_trainer_and_is_no_bad_sample(serve, photos, monkeypatch):
    def fail(self, plan):
        raise DeviceError("NVIDIA's driver answers cuLaunchKernel with CUDA_ERROR_ECC_UNCORRECTABLE")

    client = serve(photos, kernel="cuda", threads=1)
    with monkeypatch.context() as patch:
        patch.setattr(LoopStream, "run", fail)
        for _ in range(3):  # More often than there are streams, none of which may be lost.
            with pytest.raises(feedline.UnavailableError, match="ECC_UNCORRECTABLE"):
                client.peek()
    assert client.peek().valid.all()


@pytest.mark.gpu
def test_a_batch_map_runs_on_the_gpu_beside_the_decoder_and_its_device_counts(photos):
    require(find_spec("tensorflow"), "needs TensorFlow with its CUDA libraries: pip install '.[gpu]'")
    code = """
import sys, feedline, feedline_server as fs
def scale(images, labels):
    import tensorflow as tf
    return tf.cast(images, tf.float32) / 255, labels
pipeline = fs.Pipeline(fs.ImageFolder(sys.argv[1]), [fs.CenterCrop(32)], batch_steps=[fs.BatchMap(scale)])
fingerprints = set()
for settings in {"device": "gpu", "gpu_memory": 1024}, {}:
    with fs.serve({"train": pipeline}, **settings) as server, feedline.connect(server.target) as client:
        assert 0 < client.peek().features.max() <= 1
        fingerprints.add(client.pipelines()["train"].output_fingerprint)
assert len(fingerprints) == 2
import tensorflow as tf
print(tf.config.experimental.get_memory_info("GPU:0")["peak"])
"""
    assert 32 * 32 * 3 * 4 <= int(run_python(code, photos)) <= 256 << 20
