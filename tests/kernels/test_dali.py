"""What is particular to the DALI kernel. With its CPU operators it also runs all tests of the `kernel` fixture."""

import io
import logging
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline
import feedline_server as fs
from feedline_server.devices.device import CPU, Device, Gpu
from feedline_server.devices.self_test import compare
from feedline_server.errors import DeviceError
from feedline_server.kernels import load_kernel, read_header
from tests.kernels.pictures import (
    difference,
    encode,
    examples,
    exif,
    jpeg,
    one_pass,
    passes_for,
    photo,
    pillow_passes,
    render,
    resize_like_dali,
)
from tests.processes import metric, run_python
from tests.requirements import require_dali, shared_data

pytestmark = pytest.mark.heavy
ON_GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu_with_hardware_decoder")]
SERVERS = [{"kernel": "dali"}, pytest.param({"device": "gpu"}, marks=pytest.mark.gpu)]
RECIPES = {
    "train": [fs.RandomResizedCrop(224), fs.RandomFlip()],
    "validation": [fs.Resize(short_side=256), fs.CenterCrop(224)],
    "bicubic": [fs.RandomResizedCrop(224, interpolation="bicubic")],
}


@pytest.fixture(autouse=True, scope="module")
def _installed():
    require_dali()


@pytest.fixture(scope="module", params=["dali", *ON_GPUS])
def graph_kernel(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def runs(monkeypatch):
    """The files of each run of a graph. `runs.fail(files)` may raise in its place."""
    from feedline_server.kernels.dali.lane import Lane

    class Runs(list):
        def fail(self, files):
            pass

    def recorded(self, files, *rest):
        seen.append(files)
        seen.fail(files)
        real(self, files, *rest)

    seen, real = Runs(), Lane.render
    monkeypatch.setattr(Lane, "render", recorded)
    return seen


def render_all(kernel, files, size=24):
    passes = np.array([[one_pass((2, 3, 30, 31), (size, size))]] * len(files), np.int32)
    out = np.zeros((len(files), size, size, 3), np.uint8)
    return out, kernel.render([read_header(file) for file in files], passes, list(out))


def some_jpegs(count):
    return [encode(photo(40, 44, seed), "JPEG") for seed in range(count)]


def with_stray_bytes(file):
    """libjpeg-turbo skips them, and nvImageCodec's parser gives up."""
    at = file.index(b"\xff\xc4")
    return file[:at] + b"junk" + file[at:]


@examples(300)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 8), st.data())
def test_any_passes_in_any_orientation_match_pillow(graph_kernel, native, height, width, orientation, data):
    file = jpeg(height, width, (1, 1), exif=exif(orientation))
    image = read_header(file)
    passes = data.draw(passes_for(image.height, image.width, interpolations=["bilinear", "bicubic"]))
    slack = 0 if graph_kernel.name.endswith("CPU") else 4  # For nvJPEG's own IDCT and conversion of colours.
    expected = pillow_passes(render(native, file), passes, resize_like_dali)
    assert difference(render(graph_kernel, file, passes), expected).max() <= len(passes) + 2 + slack


def test_an_image_comes_out_the_same_among_any_neighbours(graph_kernel):
    files = [*some_jpegs(70), jpeg(900, 1300), jpeg(50, 50, None), jpeg(60, 40, exif=exif(6))]
    together, failures = render_all(graph_kernel, files)
    assert not failures
    for row in (0, 63, 64, 70, 71, 72):
        np.testing.assert_array_equal(render_all(graph_kernel, [files[row]])[0][0], together[row])
    np.testing.assert_array_equal(render_all(graph_kernel, files[::-1])[0][::-1], together)


def test_unusual_files_get_the_cpu_kernels_own_bytes(graph_kernel, native, runs):
    pixels = photo(40, 44)
    unusual = [
        encode(Image.fromarray(pixels).convert("CMYK"), "JPEG"),
        encode(pixels, "JPEG", progressive=True),
        encode(pixels, "JPEG", keep_rgb=True, subsampling=0),
        jpeg(40, 44, (4, 1)),
        jpeg(40, 16_400),
        encode(pixels[..., 0].astype(np.uint16) * 251, "PNG"),
        encode(np.dstack([pixels, pixels[..., 0]]), "PNG"),
    ]
    usual = [jpeg(40, 44, sampling) for sampling in (None, (1, 1), (2, 1), (1, 2), (2, 2))]
    rendered, failures = render_all(graph_kernel, unusual + usual)
    assert (failures, runs) == ({}, [usual])
    np.testing.assert_array_equal(rendered[: len(unusual)], render_all(native, unusual)[0])


def test_the_graph_gives_each_image_its_own_filter_and_leaves_nearest_to_the_cpu_kernel(graph_kernel, native, runs):
    files, out = some_jpegs(3), np.zeros((3, 70, 70, 3), np.uint8)
    passes = [[one_pass((2, 3, 30, 31), (70, 70), interpolation=way)] for way in ("bicubic", "nearest", "bilinear")]
    assert not graph_kernel.render([*map(read_header, files)], np.array(passes, np.int32), list(out))
    assert runs == [files[::2]]
    for pixels, file, own, kernel in zip(out, files, passes, (graph_kernel, native, graph_kernel), strict=True):
        np.testing.assert_array_equal(pixels, render(kernel, file, own))


def test_damage_outside_the_window_is_found_before_the_graph_runs(graph_kernel, runs):
    files = some_jpegs(3)
    files.insert(1, jpeg(200, 200)[:-400] + b"\xff\xd9")
    _, failures = render_all(graph_kernel, files)
    assert ({row: failure.reason for row, failure in failures.items()}, runs) == ({1: "truncated"}, [some_jpegs(3)])


def test_a_file_that_dali_cannot_read_goes_to_the_cpu_kernel_and_changes_no_neighbour(dali, native, runs, caplog):
    files = some_jpegs(9)
    expected, _ = render_all(dali, files)
    files[6] = odd = with_stray_bytes(files[6])
    expected[6] = render_all(native, [odd])[0][0]
    for first_time in (True, False):
        runs.clear()
        rendered, failures = render_all(dali, files)
        np.testing.assert_array_equal(rendered, expected)
        assert (failures, [odd] in runs, len(runs) == 1) == ({}, first_time, not first_time)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize("error", [RuntimeError("Can't allocate 4194304 bytes on device 0."), MemoryError()])
def test_a_lack_of_memory_is_an_error_and_never_a_change_of_path(dali, runs, error):
    expected, _ = render_all(dali, files := some_jpegs(1))

    def fail(_):
        if len(runs) == 2:
            raise error

    runs.fail = fail
    with pytest.raises(DeviceError, match=r"run out of memory.*--gpu-memory"):
        render_all(dali, files)
    np.testing.assert_array_equal(render_all(dali, files)[0], expected)
    assert runs == [files] * 3


@pytest.mark.parametrize(("failing_runs", "by_the_graph"), [({1}, True), ({1, 2}, False)])
def test_a_failure_in_one_window_leaves_the_files_other_windows_to_the_graph(
    dali, native, runs, failing_runs, by_the_graph
):
    files = some_jpegs(1)
    graphs, cpus = render_all(dali, files, size=9)[0], render_all(native, files, size=9)[0]
    assert (graphs != cpus).any()

    def fail(_):
        if len(runs) - 1 in failing_runs:
            raise RuntimeError("Failed to decode sample #0")

    runs.fail = fail
    np.testing.assert_array_equal(render_all(dali, files, size=9)[0], graphs if by_the_graph else cpus)
    np.testing.assert_array_equal(render_all(dali, files, size=9)[0], graphs)


@pytest.mark.parametrize(
    ("free", "message"), [(1 << 20, "GPU 0 .A. has run out of memory"), (1 << 32, "no file is at fault")]
)
def test_a_gpu_that_is_full_or_broken_is_not_taken_for_a_bad_file(native, runs, monkeypatch, free, message):
    from feedline_server.devices import cuda
    from feedline_server.kernels.dali.lane import Lane

    def fail(*_):
        raise RuntimeError("Failed to decode sample #0")

    runs.fail = fail
    monkeypatch.setattr(Lane, "prepare", fail)
    monkeypatch.setattr(cuda, "free_memory", lambda gpu: free)
    kernel = load_kernel(None, Device((Gpu(0, "A", "", 0),)))
    assert (kernel.name, "nvidia-nvjpeg-" in kernel.pixel_version) == ("dali on A", True)
    with pytest.raises(DeviceError, match=message):
        render_all(kernel, some_jpegs(2))


def test_decoding_whole_pictures_gives_the_same_pixels_under_another_name(dali):
    whole, files = (
        load_kernel("dali", Device(windowed=False)),
        [jpeg(40, 50, (1, 1), exif=exif(n)) for n in range(1, 9)],
    )
    np.testing.assert_array_equal(render_all(whole, files)[0], render_all(dali, files)[0])
    assert whole.name != dali.name


def test_little_memory_makes_smaller_runs_of_the_same_pixels(dali, runs):
    expected, _ = render_all(dali, files := some_jpegs(10))
    tight = load_kernel("dali", Device(decoder_memory=240_000))
    runs.clear()
    np.testing.assert_array_equal(render_all(tight, files)[0], expected)
    assert [len(run) for run in runs] == [3, 3, 3, 1]
    with pytest.raises(DeviceError, match=r"for one image.*--gpu-memory"):
        render_all(tight, files, size=200)


def test_dali_is_left_no_other_decoder_to_fall_back_on():
    from feedline_server.kernels.dali.lane import Lane, first_pixels

    lane, plan = Lane(CPU, None, 1, 1 << 30), first_pixels(np.array([[9, 9]]), 1, windowed=True)
    lane.render([encode(photo(9, 9), "JPEG")], 81, plan, out := [np.empty((1, 1, 3), np.uint8)])
    with pytest.raises(RuntimeError, match="Failed to decode"):
        lane.render([encode(photo(9, 9), "PNG")], 81, plan, out)


@pytest.mark.parametrize("hardware_decoder", [False, True])
def test_the_gpu_form_differs_from_the_cpu_form_in_devices_alone(hardware_decoder):
    from feedline_server.kernels.dali.graph import define

    def operators(on_gpu):
        pipeline = define(2, 1, Device((Gpu(0, "A", "", 0),) * on_gpu, hardware_decoder=hardware_decoder), None)
        assert b"ImageSlice" in pipeline.serialize()
        return [(re.sub(r"^\w+__", "", op._op.schema.Name()), op._op.device) for op in pipeline._ops]

    on_cpu, on_gpu = operators(False), operators(True)
    assert [name for name, _ in on_gpu] == [name for name, _ in on_cpu]
    assert {device for _, device in on_cpu} == {"cpu"}
    moved = [each for each in on_gpu if each[1] != "cpu"]
    assert moved == [("ImageSlice", "mixed"), *[("Slice", "gpu"), ("Resize", "gpu")] * 2, ("Slice", "gpu")]


def test_the_kernel_imports_and_runs_without_tensorflow(native):
    code = """
import sys
from feedline_server.devices.self_test import compare
from feedline_server.kernels import load_kernel
compare(load_kernel("dali"), load_kernel("native"))
print("tensorflow" in sys.modules)
"""
    assert run_python(code) == "False\n"


@pytest.mark.parametrize("fault", ["shifted", "swapped colours", "neighbours"])
def test_the_self_test_finds_wrong_pixels(native, fault):
    class Faulty:
        def render(self, images, passes, out):
            passes = passes.copy()
            passes[:, 0, 1] += fault == "shifted"
            native.render(images, passes, out)
            for pixels in out:
                pixels[:] = pixels[..., ::-1] if fault == "swapped colours" else pixels
                pixels[0, 0, 0] ^= fault == "neighbours" and len(images) > 1
            return {}

    with pytest.raises(DeviceError, match="alone than among" if fault == "neighbours" else "differs from the CPU"):
        compare(Faulty(), native)


def test_the_self_test_allows_for_a_decoder_that_repeats_chroma_as_nvjpeg_does(native):
    import tensorflow as tf

    from feedline_server.kernels import RAW, EncodedImage
    from feedline_server.kernels.exif import set_upright

    class Repeating:
        def render(self, images, passes, out):
            options = {"channels": 3, "fancy_upscaling": False, "dct_method": "INTEGER_ACCURATE"}
            upright = [set_upright(tf.io.decode_jpeg(i.file, **options).numpy(), i.orientation) for i in images]
            return native.render([EncodedImage(pixels, *pixels.shape[:2], RAW) for pixels in upright], passes, out)

    compare(Repeating(), native)


@pytest.mark.parametrize("settings", SERVERS)
def test_real_photos_are_served_within_a_level_and_a_half_of_the_cpu_kernels(serve, native, settings):
    source = fs.ImageFolder(shared_data("photos/clothing/train"))
    pipelines = {name: fs.Pipeline(source, steps, limit=256) for name, steps in RECIPES.items()}
    ours, theirs = serve(pipelines, **settings), serve(pipelines)
    for name in RECIPES:
        for one, other in zip(*(each.stream(name, batch_size=100) for each in (ours, theirs)), strict=True):
            assert one.ids.tolist() == other.ids.tolist()
            assert 0 < difference(one.features, other.features).mean() < 1.5


@pytest.mark.parametrize("settings", SERVERS)
@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_a_folder_of_every_kind_of_file_is_served_as_by_the_cpu_kernel(serve, native, tmp_path, settings):
    pixels = np.asarray(Image.fromarray(photo(8, 10)).resize((100, 80), Image.Resampling.BICUBIC))
    picture, whole = Image.fromarray(pixels), encode(pixels, "JPEG", subsampling=0)
    good = {f"turned-{n}.jpg": encode(pixels, "JPEG", subsampling=0, exif=exif(n)) for n in range(1, 9)}
    good |= {f"{mode}.png": encode(picture.convert(mode), "PNG") for mode in ("L", "P", "1")}
    good |= {f"{mode}.jpg": encode(picture.convert(mode), "JPEG") for mode in ("L", "CMYK")}
    good |= {f"{format}.jpg": encode(pixels, format) for format in ("PNG", "WEBP", "BMP", "TIFF")}
    picture.save(animation := io.BytesIO(), "GIF", save_all=True, append_images=[picture.rotate(90)])
    good |= {
        "deep.png": encode(pixels[..., 0].astype(np.uint16) * 257, "PNG"),
        "clear.png": encode(np.dstack([pixels, pixels[..., 0]]), "PNG"),
        "animation.gif": animation.getvalue(),
        "small.jpg": encode(pixels[:9, :20], "JPEG", subsampling=0),
        "trailer.jpg": whole + b"more",
    }
    at = whole.index(b"\xff\xc0") + 5
    bad = {"empty.jpg": b"", "text.jpg": b"<html>", "cut.jpg": whole[:-200], "closed.jpg": whole[:-200] + b"\xff\xd9"}
    bad["huge.jpg"] = whole[:at] + b"\xff" * 4 + whole[at + 4 :]
    for name, content in (good | bad | {"._litter.jpg": b"", "Thumbs.db": b""}).items():
        (tmp_path / name).write_bytes(content)

    pipeline = fs.Pipeline(fs.ImageFolder(tmp_path), [fs.RandomCrop(48), fs.Resize(32)], max_bad_fraction=1)
    ours, theirs = serve(pipeline, **settings), serve(pipeline)
    for one, other in zip(*(each.stream(batch_size=64, epochs=3) for each in (ours, theirs)), strict=True):
        assert (one.errors, one.ids.tolist()) == (other.errors, other.ids.tolist())
        assert ({error.key for error in one.errors}, one.valid.sum()) == (set(bad), len(good))
        assert difference(one.features, other.features).mean(axis=(1, 2, 3)).max() < 1.5
    with pytest.raises(fs.PipelineError, match=r"differ in size.*resize"):
        serve(fs.Pipeline(fs.ImageFolder(tmp_path)), **settings)


@pytest.mark.parametrize("settings", SERVERS)
def test_a_stream_never_mixes_two_kernels_and_the_metrics_name_the_device(serve, native, folder, settings):
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)])
    ours, theirs = serve(pipeline, **settings), serve(pipeline)
    one, other = ours.pipelines()["train"], theirs.pipelines()["train"]
    assert (one.order_fingerprint == other.order_fingerprint, one.output_fingerprint == other.output_fingerprint) == (
        True,
        False,
    )
    assert metric(ours.server, "device_info", pipeline="train", device=settings.get("device", "cpu")) == 1
    if "device" in settings:
        assert 0 < metric(ours.server, "gpu_memory_used_bytes") < metric(ours.server, "gpu_memory_capacity_bytes")


def test_running_out_of_memory_reaches_the_trainer_and_the_server_goes_on(serve, tmp_path, runs):
    (tmp_path / "a.jpg").write_bytes(some_jpegs(1)[0])
    client = serve(fs.Pipeline(fs.ImageFolder(tmp_path), [fs.CenterCrop(8)]), kernel="dali")

    def fail(_):
        raise RuntimeError("CUDA runtime API error cudaErrorMemoryAllocation (2): out of memory")

    runs.fail = fail
    with pytest.raises(feedline.UnavailableError, match="run out of memory"):
        client.peek()
    del runs.fail
    assert client.peek().valid.all()


@pytest.mark.gpu
def test_batch_steps_run_on_the_gpu_beside_the_decoder(tmp_path):
    (tmp_path / "a.jpg").write_bytes(some_jpegs(1)[0])
    code = """
import sys, feedline, feedline_server as fs
def scale(images, labels):
    import tensorflow as tf
    return tf.cast(images, tf.float32) / 255, labels
pipeline = fs.Pipeline(fs.ImageFolder(sys.argv[1]), [fs.CenterCrop(32)], batch_steps=[fs.BatchMap(scale)])
with fs.serve({"train": pipeline}, device="gpu", gpu_memory=2048) as server, feedline.connect(server.target) as client:
    assert 0 < client.peek().features.max() <= 1
    import tensorflow as tf
    print(tf.config.experimental.get_memory_info("GPU:0")["peak"])
"""
    assert 32 * 32 * 3 * 4 <= int(run_python(code, tmp_path)) < 512 << 20
