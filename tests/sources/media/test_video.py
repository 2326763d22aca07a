import struct
from pathlib import Path

import numpy as np
import pytest

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.video import clips_of, frames_of
from tests.folders import save
from tests.sources.media.recordings import PATTERN, count_frames, ffmpeg, probe, record, record_together

FORMATS = {
    "a.mp4": "",
    "fast.mp4": "-movflags faststart",
    "fragments.mp4": "-movflags frag_keyframe+empty_moov -g 3",
    "deep.mkv": "-pix_fmt yuv420p10le",
    "a.webm": "-deadline realtime",
    "a.avi": "-bf 2",
    "h264.avi": "-c:v libx264",
    "jpeg.avi": "-c:v mjpeg",
    "a.ogv": "",
    "a.ts": "",
    "a.mpg": "-r 25",
    "a.flv": "",
}


@pytest.fixture(scope="module", autouse=True)
def _patterns(tmp_path_factory):
    record_together(tmp_path_factory.mktemp("patterns"), FORMATS)


def images(path, short_side=None):
    return np.stack([sample["image"] for sample in frames_of(str(path), short_side, 1)])


def assert_as_ffmpeg_shows(path):
    ours = images(path)
    options = "-fps_mode passthrough -sws_flags bilinear+accurate_rnd+full_chroma_int -f rawvideo -pix_fmt rgb24 -"
    theirs = np.frombuffer(ffmpeg("-i", path, *options.split()), np.uint8)
    assert len(ours) == count_frames(path)
    # Only in brightness, since older versions of FFmpeg place the colour samples half a pixel off.
    difference = np.abs((ours - theirs.reshape(ours.shape).astype(int)) @ [0.299, 0.587, 0.114]).mean()
    assert difference < 2


@pytest.mark.parametrize("name", FORMATS)
def test_frames_are_those_that_ffmpeg_gives_and_always_the_same(tmp_path, name):
    assert_as_ffmpeg_shows(path := record(tmp_path / name, FORMATS[name]))
    assert np.array_equal(images(path), images(path))
    times = [sample["time"] for sample in frames_of(path, None, 1)]
    np.testing.assert_allclose(times, np.arange(len(times)) / len(times), atol=1e-3)


@pytest.mark.parametrize("matrix", ["bt601", "bt709", "bt2020"])
@pytest.mark.parametrize("span", ["tv", "pc"])
def test_colours_follow_the_range_and_the_matrix(tmp_path, matrix, span):
    tag = {"bt601": "smpte170m", "bt709": "bt709", "bt2020": "bt2020nc"}[matrix]
    options = (
        f"-vf scale=out_color_matrix={matrix}:out_range={span},format=yuv420p -colorspace {tag} -color_range {span}"
    )
    path = record(tmp_path / "a.mkv", f"{options} -c:v ffv1", "color=0xdc2850:size=32x32:duration=0.1,format=rgb24")
    assert np.abs(images(path).astype(int) - (220, 40, 80)).max() <= 2


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0)])
def test_frames_are_upright(tmp_path, matrix):
    data = bytearray(Path(path := record(tmp_path / "a.mp4")).read_bytes())
    a, b, c, d = (entry << 16 for entry in matrix)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    Path(path).write_bytes(data)
    assert_as_ffmpeg_shows(path)
    assert images(path, 32).shape[1:3] == ((48, 32) if b else (32, 48))


def test_a_varying_rate_repeats_no_frame_and_keeps_the_times(tmp_path):
    path = record(tmp_path / "a.mkv", "-vf setpts=N*N -fps_mode passthrough")
    expected = [*map(float, probe(path, "frame=pts_time"))]
    assert [sample["time"] for sample in frames_of(path, None, 1)] == pytest.approx(expected)


def test_a_video_trimmed_without_encoding_has_only_the_frames_that_are_shown(tmp_path):
    ffmpeg("-ss", 0.45, "-i", record(tmp_path / "a.mp4"), "-c", "copy", tmp_path / "b.mp4")
    assert len(images(tmp_path / "b.mp4")) == count_frames(tmp_path / "b.mp4") == 5


def test_videos_are_shrunk_and_never_enlarged(tmp_path):
    path = record(tmp_path / "a.mp4")
    assert [images(path, side).shape for side in (21, 500)] == [(10, 21, 31, 3), (10, 64, 96, 3)]


@pytest.mark.parametrize(("step", "length", "stride"), [(1, 4, 4), (2, 3, 1), (2, 2, 5), (3, 1, 2), (1, 10, 1)])
def test_clips_are_runs_of_the_frames(tmp_path, step, length, stride):
    frames = images(path := record(tmp_path / "a.mp4"))
    clips = [*clips_of(path, None, step, length, stride)]
    assert [clip["frame"] for clip in clips] == [*range(0, 10 - (length - 1) * step, stride)]
    assert all(np.array_equal(clip["clip"], frames[clip["frame"] :: step][:length]) for clip in clips)


def test_a_video_shorter_than_a_clip_is_not_passed_over_silently(tmp_path):
    with pytest.raises(BadSampleError, match="fewer than the 11 frames"):
        [*clips_of(record(tmp_path / "a.mp4"), None, 2, 6, 1)]


def test_cover_art_is_no_video(tmp_path):
    cover = f"-i {save(tmp_path / 'cover.png')} -map 1 -map 0 -c:v:0 copy -disposition:v:0 attached_pic"
    assert images(record(tmp_path / "a.mp4", cover)).shape == (10, 64, 96, 3)
    with pytest.raises(BadSampleError, match="no video stream"):
        images(record(tmp_path / "b.mp4", cover, "sine=duration=0.2"))


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "fragments.mp4", "deep.mkv", "a.webm", "a.avi", "a.ogv"])
def test_a_video_that_is_cut_short_is_bad(tmp_path, name):
    data = Path(record(tmp_path / name, FORMATS[name])).read_bytes()
    for share in (0, 0.1, 0.5, 0.77, 0.9):
        (tmp_path / name).write_bytes(data[: int(len(data) * share)])
        with pytest.raises(BadSampleError):
            images(tmp_path / name)


@pytest.mark.parametrize("name", ["fast.mp4", "a.avi", "a.ts"])
def test_a_video_with_a_hole_is_bad(tmp_path, name):
    data = bytearray(Path(record(tmp_path / name, FORMATS[name], PATTERN + "2")).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2000] = bytes(2000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadSampleError):
        images(tmp_path / name)


def test_bytes_after_the_end_and_a_recording_without_a_length_are_fine(tmp_path):
    path = Path(record(tmp_path / "a.mp4"))
    (tmp_path / "live.mkv").write_bytes(ffmpeg("-i", path, "-c", "copy", "-f", "matroska", "-"))
    path.write_bytes(path.read_bytes() + b"something that a phone appends")
    assert len(images(path)) == len(images(tmp_path / "live.mkv")) == 10


OPEN_GOP = "-c:v libx264 -x264-params open-gop=1:keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0"


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv"])
def test_a_video_of_open_groups_that_was_cut_without_encoding_is_served(tmp_path, name):
    ffmpeg("-ss", 2, "-i", whole := record(tmp_path / "a.mp4", OPEN_GOP, PATTERN + "4"), "-c", "copy", tmp_path / name)
    assert count_frames(tmp_path / name) == 20
    assert np.array_equal(images(tmp_path / name), images(whole)[20:])


@pytest.mark.parametrize("options", ["-c:v libx264 -g 10", OPEN_GOP, "-g 10"])
def test_a_recording_that_begins_between_key_frames_is_served_from_the_next(tmp_path, options):
    data = Path(whole := record(tmp_path / "a.ts", options, PATTERN + "4")).read_bytes()
    (tmp_path / "late.ts").write_bytes(data[len(data) // 188 // 8 * 188 :])
    assert np.array_equal(images(tmp_path / "late.ts"), images(whole)[10:])


@pytest.mark.parametrize(("name", "options"), [("a.ts", "-c:v libx264"), ("a.m2ts", ""), ("a.mpg", "")])
def test_videos_that_were_joined_are_served_with_times_that_go_on(tmp_path, name, options):
    once = images(path := Path(record(tmp_path / name, options, PATTERN.replace("10", "25") + "1")))
    path.write_bytes(path.read_bytes() * 2)
    assert np.array_equal(images(path), np.concatenate([once, once]))
    times = [sample["time"] for sample in frames_of(str(path), None, 1)]
    np.testing.assert_allclose(times, np.arange(2 * len(once)) / 25, atol=1e-3)


def test_a_transport_stream_that_has_lost_packets_is_bad(tmp_path):
    data = Path(path := record(tmp_path / "a.ts", "-c:v libx264")).read_bytes()
    middle = len(data) // 188 // 2 * 188
    Path(path).write_bytes(data[:middle] + data[middle + 3 * 188 :])
    with pytest.raises(BadSampleError):
        images(path)
