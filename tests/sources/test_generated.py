import ctypes
import errno
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import noise

pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")


def everything(client, name=None):
    count = client.stream(name, batch_size=1).steps_per_epoch
    return next(client.stream(name, batch_size=count, shuffle=False))


def test_nested_samples_arrive_in_their_shape_and_ids_follow_the_inputs(serve):
    def samples(number, path, pause):
        assert (type(number), type(path), type(pause)) == (int, type(Path()), float)
        time.sleep(pause)
        for row in range(number):
            features = np.full((2, 2), row, np.float32), {"name": f"é{number}", "raw": b"a\0", "pid": os.getpid()}
            yield features, [number]

    client = serve(
        fs.Pipeline(fs.Generated([(2, Path("a/b"), 0.3), (0, Path("a/c"), 0.0), (3, Path("a/d"), 0.0)], samples)),
        threads=2,
    )
    (matrix, meta), labels = everything(client)
    assert (matrix.dtype, matrix.shape, matrix[:, 0, 0].tolist()) == (np.float32, (5, 2, 2), [0, 1, 0, 1, 2])
    assert (meta["name"].tolist(), meta["raw"][0]) == (["é2"] * 2 + ["é3"] * 3, b"a\0")
    assert labels.tolist() == client.labels().tolist() == [[2], [2], [3], [3], [3]]
    assert os.getpid() not in meta["pid"]
    assert client.keys(None, [1, 2]) == ["a/b:1", "a/d:0"]


def test_types_and_shapes_come_from_all_the_samples(serve):
    def samples(number):
        yield {"score": [0, 0.5][number], "boxes": [[], [[1, 2, 3, 4]]][number], "label": ["cat", "ant"][number]}

    client = serve(fs.Pipeline(fs.Generated(range(2), samples)))
    batch = everything(client)
    assert batch.features["score"].tolist() == [0.0, 0.5]
    assert (batch.features["boxes"].tolist(), batch.lengths["boxes"].tolist()) == ([[[0] * 4], [[1, 2, 3, 4]]], [0, 1])
    assert (batch.labels.tolist(), client.pipelines()["train"].classes) == ([1, 0], ["ant", "cat"])


def test_frames_of_different_sizes_go_through_the_geometric_steps(serve):
    def frames(height, width):
        yield (np.ones(3), noise(height, width)), 0

    source = fs.Generated([(20, 30), (12, 30)], frames)
    client = serve({"cut": fs.Pipeline(source, [fs.CenterCrop(8)]), "whole": fs.Pipeline(source)})
    assert np.array_equal(
        everything(client, "cut").features[1], [noise(20, 30)[6:14, 11:19], noise(12, 30)[2:10, 11:19]]
    )
    assert everything(client, "whole").lengths["features.1"].tolist() == [20, 12]

    client = serve(fs.Pipeline(fs.Generated([(20, 30), (12, 31)], frames)))
    with pytest.raises(feedline.BadDataError, match=r"'20, 30:0' comes to 20 × 30 × 3 and '12, 31:0' to 12 × 31"):
        everything(client)


def test_a_crash_and_an_exception_each_cost_one_input(serve, caplog):
    def samples(number):
        yield {"x": number}
        if number == 1:
            ctypes.string_at(0)
        yield {"x": 6 // (number - 3)}

    batch = everything(serve(fs.Pipeline(fs.Generated(range(5), samples))))
    assert batch.features["x"][batch.valid].tolist() == [0, -2, 2, -6, 4, 6]
    crash, exception = batch.errors
    assert (crash.key, exception.key, exception.reason) == ("1:0", "3:0", "failed")
    assert "killed by signal 11" in crash.cause
    assert exception.cause.startswith("ZeroDivisionError")
    assert "6 // (number - 3)" in caplog.text


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda number: {"x": 1 / 0}, "failed on 3 of its 3 inputs.*ZeroDivisionError"),
        (lambda number: {"x": object()}, '"x" holds object'),
        (lambda number: {"ab"[number % 2]: 1}, "do not go with the others: it has the fields"),
        (lambda number: {"x": [1, "one"][number % 2]}, '"x" is .*, and before it was'),
    ],
)
def test_samples_that_cannot_be_served_fail_their_pipeline_alone(serve, folder, sample, message):
    broken = fs.Pipeline(fs.Generated(range(3), lambda number: iter([sample(number)])))
    client = serve({"broken": broken, "photos": fs.Pipeline(fs.ImageFolder(folder), [fs.Resize(4)])})
    with pytest.raises(feedline.UnavailableError, match=message):
        client.stream("broken", batch_size=1)
    assert len(client.peek("photos").ids) == 8


def test_a_fault_of_the_storage_is_tried_again_and_is_never_a_bad_sample(serve, tmp_path):
    def samples(faults):
        (tries := tmp_path / f"tries-{faults}").mkdir(exist_ok=True)
        (tries / str(count := len(os.listdir(tries)))).touch()
        yield {"x": min(count, faults)}  # Both pipelines may compute the input 0, which must not differ.
        if count < faults:
            raise OSError(errno.EIO, "Input/output error")

    client = serve({str(faults): fs.Pipeline(fs.Generated([0, faults], samples)) for faults in (2, 9)})
    assert everything(client, "2").features["x"].tolist() == [0, 2]
    with pytest.raises(feedline.UnavailableError, match=r"cannot read '9', after 4 attempts: .*Input/output error"):
        everything(client, "9")


def test_the_samples_of_one_input_stay_together_in_a_split(serve):
    source = fs.Generated(range(30), lambda number: ({"x": number} for _ in range(3)))
    client = serve({part: fs.Pipeline(source, split=fs.Split({"a": 0.5, "b": 0.5}, part)) for part in "ab"})
    a, b = (everything(client, part).features["x"].tolist() for part in "ab")
    assert set(a).isdisjoint(b)
    assert sorted(a + b) == np.repeat(range(30), 3).tolist()


def test_files_with_common_names_are_split_one_by_one_wherever_they_lie(serve):
    def part(root):
        inputs = [(f"{root}/s{number // 2}/{number % 2}/video.mp4", number) for number in range(24)]
        source = fs.Generated(inputs, lambda path, number: iter([{"x": number}]))
        return everything(serve(fs.Pipeline(source, split=fs.Split({"a": 0.5, "b": 0.5}, "a")))).features["x"].tolist()

    assert (numbers := part("/here")) == part("/over/there")
    assert {number % 2 for number in numbers} == {0, 1}


@pytest.mark.parametrize("holding", [lambda path: SimpleNamespace(path=path), lambda path: np.array([path], object)])
def test_a_file_is_noticed_inside_any_input(serve, tmp_path, holding):
    source = fs.Generated([holding(path := tmp_path / "a.txt")], lambda given: iter([{"text": path.read_text()}]))
    for text in ("old", "newer"):
        path.write_text(text)
        assert everything(serve(fs.Pipeline(source))).features["text"].tolist() == [text]


def test_a_file_that_vanishes_during_the_warm_is_no_bad_sample(serve, tmp_path):
    def samples(path):
        yield {"text": path.read_text()}
        (tmp_path / "b").unlink()

    for name in "ab":
        (tmp_path / name).touch()
    client = serve(fs.Pipeline(fs.Generated([tmp_path / "a", tmp_path / "b"], samples)), threads=1)
    with pytest.raises(feedline.UnavailableError, match="b' has vanished"):
        everything(client)


SCRIPT = """
import threading
import feedline, feedline_server as fs

class Reader:
    def __init__(self, factor):
        self.lock, self.factor = threading.Lock(), factor

    def samples(self, number):
        with self.lock:
            print("noise")
            yield {"x": number * self.factor}

pipelines = {"train": fs.Pipeline(fs.Generated([1, 2], Reader(5).samples))}

if __name__ == "__main__":
    with fs.serve(pipelines) as server, feedline.connect(server.target) as client:
        print(client.peek().features["x"].tolist())
"""


def test_a_method_of_an_unpicklable_object_works_in_a_pipeline_file_and_in_a_script(serve, tmp_path):
    (file := tmp_path / "script.py").write_text(SCRIPT)
    client = serve(file)
    assert everything(client).features["x"].tolist() == [5, 10]

    file.write_text(SCRIPT.replace("Reader(5)", "Reader(7)"))
    assert subprocess.check_output([sys.executable, file], text=True) == "[7, 14]\n"


@pytest.mark.heavy
def test_values_that_a_worker_would_not_see_keep_the_generator_in_the_server(tmp_path):
    changed = SCRIPT.replace(
        "    with fs.serve", "    pipelines['train'].source.function.__self__.factor = 9\n    with fs.serve"
    )
    (file := tmp_path / "script.py").write_text(changed)
    result = subprocess.run([sys.executable, file], capture_output=True, text=True)
    assert result.stdout.endswith("[9, 18]\n")
    assert "captures other values when its file runs again" in result.stderr


def test_a_generator_that_no_worker_can_get_runs_in_threads(serve):
    lock = threading.Lock()
    client = serve(fs.Pipeline(fs.Generated([1, 2], lambda number: iter([{"x": number + lock.locked()}]))))
    assert everything(client).features["x"].tolist() == [1, 2]
    assert "<lambda> runs in the server's threads" in client.server.summary
