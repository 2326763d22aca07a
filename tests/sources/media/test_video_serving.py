"""What a server caches of videos, and how clips go with the other parts of a pipeline."""

import shutil

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.sources.media.recordings import PATTERN, record
from tests.sources.media.videos import from_the_start
from tests.storage.buckets import upload


def stored_bytes(cache):
    return sum(path.stat().st_size for path in cache.rglob("*.pack"))


@pytest.fixture
def videos(tmp_path):
    record(tmp_path / "videos/cat/a.mp4", "-g 10", PATTERN + "4")
    record(tmp_path / "videos/dog/b.ts", "-g 10", PATTERN + "4")
    return tmp_path / "videos"


def test_clips_and_frames_in_order_cache_no_pixels(serve, videos, tmp_path):
    random = fs.VideoFolder(videos, clip_length=4, frame_step=2, clips="random")
    fixed = fs.VideoFolder(videos, clip_length=4, clips_per_video=1)
    pipelines = {
        "random": fs.Pipeline(random, features=["clip", "frame"]),
        "mixed": fs.Pipeline(fs.Mix([random, fixed]), [fs.RandomResizedCrop(8)], features="clip"),
        "frames": fs.Pipeline(fs.VideoFolder(videos), shuffle=False),
    }
    client = serve(pipelines, threads=1, cache_dir=tmp_path / "cache")
    frames, starts = [*map(from_the_start, sorted(videos.glob("*/*")))], set()
    for features, labels in client.stream("random", batch_size=2, epochs=5):
        for clip, start, label in zip(features["clip"], features["frame"], labels, strict=True):
            assert np.array_equal(clip, frames[label][start::2][:4])
            starts.add(int(start))
    assert len(starts) > 5
    assert client.peek("mixed").features.shape == (4, 4, 8, 8, 3)
    in_order = [batch.features for batch in client.stream("frames", batch_size=7)]
    assert np.array_equal(np.concatenate(in_order), np.concatenate(frames))
    assert stored_bytes(tmp_path / "cache") < frames[0][0].nbytes / 2


@pytest.mark.heavy
def test_a_cache_changes_no_clip_and_cannot_follow_random_ones(serve, videos):
    source, crop = fs.VideoFolder(videos, clip_length=3, short_side=40), fs.RandomResizedCrop(16)
    client = serve({"plain": fs.Pipeline(source, [crop]), "cached": fs.Pipeline(source, [fs.Cache(), crop])}, threads=1)
    plain, cached = (next(client.stream(name, batch_size=26)).features for name in ("plain", "cached"))
    assert np.array_equal(plain, cached)
    with pytest.raises(fs.PipelineError, match="cannot come after the source, which draws at random"):
        serve(fs.Pipeline(fs.VideoFolder(videos, clips="random"), [fs.Cache()]))


def is_a_dog_without_a_draw(record):
    return record["label"] == 1 and set(record) == {"label", "start_time"}


@pytest.mark.heavy
def test_random_clips_are_filtered_and_labelled_by_what_is_not_drawn(serve, videos):
    times = fs.Rows([{"start_time": 5}, {"start_time": 7}])
    source, keep = (
        fs.Zip([fs.VideoFolder(videos, clip_length=2, clips="random"), times]),
        fs.Filter(is_a_dog_without_a_draw),
    )
    client = serve(fs.Pipeline(source, [keep], labels="start_time"), threads=1)
    batches = list(client.stream(batch_size=2, epochs=6))
    assert [batch.labels.tolist() for batch in batches] == [client.labels().tolist()] * 6 == [[7]] * 6
    assert len({batch.features["frame"].item() for batch in batches}) > 1
    with pytest.raises(fs.PipelineError, match="cannot come after random_flip"):
        serve(fs.Pipeline(source, [fs.RandomFlip(), keep]))


@pytest.mark.heavy
def test_shuffled_frames_are_cached_and_a_fill_goes_on_within_a_video(serve, tmp_path):
    frames = from_the_start(record(tmp_path / "videos/a.mp4", "", PATTERN + "30"))
    pipeline, cache = fs.Pipeline(fs.VideoFolder(tmp_path / "videos")), tmp_path / "cache"
    next((client := serve(pipeline, threads=1, cache_dir=cache)).stream(batch_size=1))
    client.server.stop()
    assert stored_bytes(cache) > frames.nbytes
    max(cache.rglob("*.pack"), key=lambda path: path.stat().st_size).unlink()
    kept = {path: path.stat().st_mtime_ns for path in cache.rglob("*.pack")}
    batch = next(serve(pipeline, threads=1, cache_dir=cache).stream(batch_size=300))
    assert np.array_equal(batch.features, frames[batch.ids])
    assert len(kept) > 3
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


@pytest.mark.parametrize("total", [10**6, 10**12])
def test_frames_that_the_disk_cannot_hold_are_refused_before_any_is_cached(serve, videos, tmp_path, monkeypatch, total):
    usage = shutil.disk_usage(tmp_path)._replace(total=total, free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(feedline.FeedlineError, match=r"these 80 need 1\.\d M.*are free.*short_side"):
        next(serve(videos, threads=1, cache_dir=tmp_path / "cache").stream(batch_size=1))
    assert stored_bytes(tmp_path / "cache") < 10_000


@pytest.mark.heavy
def test_clips_come_from_a_bucket_as_from_a_disk(serve, videos):
    record(videos / "dog/long.mp4", "-g 10 -qp 0", PATTERN + "30")  # It has several blocks.
    (videos / "dog/empty.mp4").touch()
    sources = {"disk": videos, "bucket": upload(videos)}
    options = {"clip_length": 8, "frame_step": 3, "clips": "random", "clips_per_video": 9}
    client = serve({name: fs.Pipeline(fs.VideoFolder(path, **options)) for name, path in sources.items()}, threads=1)
    with pytest.warns(feedline.BadSampleWarning, match=r"empty\.mp4"):
        disk, bucket = (next(client.stream(name, batch_size=28)) for name in sources)
    assert (len(bucket.ids), disk.state) == (27, bucket.state)
    assert np.array_equal(disk.features, bucket.features)


def test_another_librarys_name_for_the_clips_length_leads_to_ours(serve, tmp_path):
    (file := tmp_path / "a.yaml").write_text("pipelines: {a: {source: {type: video_folder, path: v, num_frames: 4}}}")
    with pytest.raises(fs.PipelineError, match='did you mean "clip_length"'):
        serve(file)
