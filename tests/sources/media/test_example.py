import json
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.processes import FEEDLINE
from tests.requirements import ROOT, shared_data
from tests.sources.media.recordings import count_frames, record

EXAMPLE = ROOT / "examples/video_generator.py"


@pytest.mark.heavy
def test_warm_counts_the_frames_that_ffprobe_counts(tmp_path):
    videos = shared_data("video")
    command = [*FEEDLINE, "warm", EXAMPLE, "--json", "--cache-dir", tmp_path]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"VIDEOS": str(videos)}))
    assert report["pipelines"]["train"]["num_samples"] == sum(map(count_frames, videos.rglob("*.mp4")))


@pytest.mark.heavy
def test_it_runs_as_a_script(tmp_path):
    record(tmp_path / "a/1.mp4")
    record(tmp_path / "b/1.mkv", "-f lavfi -i sine=duration=1")
    output = subprocess.check_output([sys.executable, EXAMPLE, tmp_path], text=True)
    assert output == "20 samples: signal (640,), frame (64, 64, 3), label (1,)\n"


def test_each_frame_has_its_own_sound_or_silence(tmp_path, monkeypatch):
    silent = record(tmp_path / "silent.mp4")
    rising = record(tmp_path / "rising.mkv", "-f lavfi -i aevalsrc=t:sample_rate=16000:duration=0.5 -c:a pcm_f32le")
    monkeypatch.setenv("VIDEOS", str(tmp_path))
    samples_of = runpy.run_path(str(EXAMPLE))["samples_of"]
    assert not any(signal.any() for (signal, _), _ in samples_of(silent, 0))
    starts = [signal[0] for (signal, _), _ in samples_of(rising, 0)]
    np.testing.assert_allclose(starts, [0, 0.1, 0.2, 0.3, 0.4, 0, 0, 0, 0, 0], atol=1e-3)


@pytest.mark.heavy
def test_the_classifier_learns_which_way_things_move():
    output = subprocess.check_output([sys.executable, ROOT / "examples/classify_videos.py"], text=True)
    right, total = map(int, re.findall(r"(\d+) of (\d+) videos right", output)[-1])
    assert right >= 0.75 * total  # Chance would get a quarter.
