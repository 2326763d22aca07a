"""Folders of videos and sounds, through a server."""

import shutil
import wave
from functools import partial

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.pipelines.loading.formats import format_of
from feedline_server.sources.media import sounds
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.video import VideoFolder
from tests.folders import save
from tests.requirements import shared_data
from tests.sources.media.recordings import record, write_wav
from tests.sources.media.videos import from_the_start


@pytest.fixture
def serve(serve):
    """Each thread would start a worker process, which takes far longer than decoding these files."""
    return partial(serve, threads=1)


def epoch(client, name="train"):
    """In order and as one batch, once the cache is full, which a shuffled stream waits for."""
    list(client.stream(name, batch_size=64, shuffle=True))
    (batch,) = client.stream(name, batch_size=client.pipelines()[name].num_samples, shuffle=False)
    return batch


def test_a_folder_of_videos_is_inferred_with_its_splits_and_classes(serve, tmp_path):
    record(tmp_path / "train/cat/a.mp4")
    record(tmp_path / "train/dog/a.mkv", "-s 40x80")
    record(tmp_path / "val/dog/a.mp4")
    (tmp_path / "train/cat/._a.mp4").write_text("litter")
    (tmp_path / "train/cat/player.ts").write_text("let a = 1")
    client = serve(tmp_path)
    images, labels = epoch(client)
    assert (images.shape, labels.tolist()) == ((20, 224, 224, 3), [0] * 10 + [1] * 10)
    assert (epoch(client, "val").labels.tolist(), client.pipelines()["val"].classes) == ([1] * 10, ["cat", "dog"])
    assert client.keys("train", [12])[0].startswith("dog/a.mkv")
    assert "ignored: 1 hidden or system, 1 .ts" in client.server.summary


def test_frames_arrive_as_decoded_with_their_times(serve, tmp_path):
    path = record(tmp_path / "a.mp4")
    features, labels = epoch(serve(fs.Pipeline(VideoFolder(tmp_path, frame_step=4), features=["image", "time"])))
    assert np.array_equal(features["image"], from_the_start(path)[::4])
    assert (features["time"].tolist(), labels) == (pytest.approx([0, 0.4, 0.8]), None)


def test_a_clips_frames_get_one_crop(serve, tmp_path):
    record(tmp_path / "still.mkv", "-c:v ffv1", "rgbtestsrc=size=96x64:rate=10:duration=1")
    source = VideoFolder(tmp_path, clip_length=3, short_side=32)
    clips = epoch(serve(fs.Pipeline(source, [fs.RandomResizedCrop(16), fs.RandomFlip()]))).features
    assert clips.shape == (3, 3, 16, 16, 3)
    assert (clips == clips[:, :1]).all()
    assert not (clips == clips[:1]).all()


def test_a_damaged_video_is_one_bad_sample(serve, tmp_path):
    record(tmp_path / "a.mp4")
    (tmp_path / "b.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:-100])
    with pytest.warns(feedline.BadSampleWarning, match=r"b\.mp4.*cut short"):
        assert epoch(serve(tmp_path)).ids.tolist() == [*range(10)]


def test_a_split_keeps_a_videos_frames_together(serve, tmp_path):
    first = record(tmp_path / "a/0.mp4")
    for number in range(1, 8):
        shutil.copy(first, tmp_path / f"a/{number}.mp4")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    split = fs.Split({"train": 0.5, "test": 0.5}, "train")
    pipeline = fs.Pipeline(VideoFolder(tmp_path), split=split, features="frame")
    frames = epoch(serve(pipeline)).features.tolist()
    assert frames == [*range(10)] * (len(frames) // 10)
    assert len(frames) < 160
    shutil.rmtree(tmp_path / "b")
    with pytest.raises(feedline.FeedlineError, match=r"far from their shares \(test 12%, train 88%\).* only 8 inputs"):
        epoch(serve(pipeline))


def test_real_sounds_arrive_as_the_wave_module_reads_them(serve):
    batch = epoch(serve(root := shared_data("audio/fsdd")))
    for path, values, length in zip(sorted(root.iterdir()), batch.features, batch.lengths["audio"], strict=True):
        with wave.open(str(path)) as file:
            assert np.array_equal(values[:length] * 32768, np.frombuffer(file.readframes(10**6), "<i2"))


def test_sample_rates_are_never_mixed(serve, tmp_path, monkeypatch):
    write_wav(tmp_path / "a/1.wav", [0] * 800, 8000)
    write_wav(tmp_path / "b/1.wav", [0] * 800, 16000)
    with pytest.raises(fs.PipelineError, match=r'"a/1.wav" has 8,000 Hz and "b/1.wav" has 16,000 Hz.*sample_rate'):
        serve(tmp_path)
    batch = epoch(serve(fs.Pipeline(AudioFolder(tmp_path, sample_rate=16000, channels=2))))
    assert batch.features.shape == (2, 1600, 2)
    assert (batch.lengths["audio"].tolist(), batch.labels.tolist()) == ([1600, 800], [0, 1])
    monkeypatch.setattr(sounds, "_RATE_PROBES", 1)
    with pytest.warns(feedline.BadSampleWarning, match="16,000 Hz"):
        assert epoch(serve(tmp_path)).ids.tolist() == [0]


def test_the_sound_of_videos_is_served_in_pieces(serve, tmp_path):
    record(tmp_path / "a.mkv", "-f lavfi -i sine=duration=1:sample_rate=8000 -c:a flac")
    batch = epoch(serve(fs.Pipeline(AudioFolder(tmp_path, duration=0.4))))
    assert batch.lengths["audio"].tolist() == [3200, 3200, 1600]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.mp4", "b.mp4", "z.jpg"], fs.ImageFolder),
        (["a.wav", "b.wav", "z.csv"], fs.Csv),
        (["a.wav", "b.MOV", "c.mp4", "notes.txt"], VideoFolder),
        (["a.wav", "b.flac", "c.mp4"], AudioFolder),
    ],
)
def test_videos_and_sounds_are_inferred_only_where_there_is_nothing_else(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).write_text("x,y\n1,2\n")
    assert format_of(tmp_path) is expected


def test_mistakes_are_explained(serve, tmp_path):
    save(tmp_path / "a.jpg")
    with pytest.raises(fs.PipelineError, match=r"no videos here. Found only other files: 1 \.jpg"):
        serve(fs.Pipeline(VideoFolder(tmp_path)))
    with pytest.raises(ValueError, match="clip_stride needs a clip_length"):
        VideoFolder(tmp_path, clip_stride=2)
    for name in ("train/a/1.wav", "test/a/1.wav"):
        write_wav(tmp_path / name, [0])
    with pytest.raises(fs.PipelineError, match="look like splits"):
        serve(fs.Pipeline(AudioFolder(tmp_path)))


def test_sounds_that_git_lfs_has_not_fetched_are_explained(serve, tmp_path):
    (tmp_path / "a.flac").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(fs.PipelineError, match=r'"a\.flac": this is a Git LFS pointer'):
        serve(tmp_path)
