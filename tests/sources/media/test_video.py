import struct
from pathlib import Path

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.core.errors import BadSampleError
from tests.folders import save
from tests.requirements import shared_data
from tests.sources.media.recordings import PATTERN, count_frames, ffmpeg, probe, record, record_together
from tests.sources.media.videos import decoded, from_the_start, images, index_of, open_videos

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
OPEN_GOP = "-c:v libx264 -x264-params open-gop=1:keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0"
PYRAMIDS = "-c:v libx264 -g 12 -x264-params bframes=5:b-adapt=0:scenecut=0"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=10:min-keyint=10:bframes=3:pools=none"
LONG = "testsrc2=size=96x64:rate=25:duration=1.8"
GROUPS = {
    "pyramids.mp4": PYRAMIDS,
    "pyramids.ts": PYRAMIDS,
    "pyramids.avi": PYRAMIDS,
    "pyramids.flv": PYRAMIDS,
    "open.mp4": OPEN_GOP,
    "open.mkv": OPEN_GOP,
    "open.ts": OPEN_GOP,
    "varying.mp4": f"{PYRAMIDS} -vf setpts=N*N -fps_mode passthrough",
    "refresh.mp4": "-c:v libx264 -x264-params intra-refresh=1:keyint=10:bframes=0",
    "interlaced.mp4": f"{PYRAMIDS} -flags +ildct",
    "sound.mkv": f"-filter_complex sine=duration=2 {PYRAMIDS}",
    "hevc.mp4": HEVC,
    "layers.mp4": f"{HEVC}:temporal-layers=1",
    "vp9.webm": "-deadline realtime -g 10",
    "vp8.webm": "-c:v libvpx -deadline realtime -g 10",
    "mpeg4.mp4": "-c:v mpeg4 -bf 2 -g 9",
    "mpeg4.avi": "-bf 2 -g 9",
    "mpeg2.mpg": "-c:v mpeg2video -bf 2 -g 9",
    "mpeg2.ts": "-bf 2 -g 9",
    "theora.ogv": "-g 10",
    "a.wmv": "-g 10",
    "png.mov": "-c:v png",
    "raw.y4m": "",
    "palette.avi": "-c:v rawvideo -pix_fmt pal8",
}
COMMON = "pyramids.mp4", "open.mkv", "open.ts", "varying.mp4", "mpeg4.avi"


@pytest.fixture(scope="module", autouse=True)
def _patterns(tmp_path_factory):
    record_together(tmp_path_factory.mktemp("patterns"), FORMATS)


def times_of(path):
    return decoded(open_videos(Path(path).parent)).fields["time"].tolist()


def copied(path, target, *options):
    """Cuts or repackages a video without encoding it, into a folder of its own."""
    target.parent.mkdir(exist_ok=True)
    ffmpeg(*options, "-i", path, "-c", "copy", target)
    return target


def assert_clips_are_exact(path):
    """Tries a clip from every frame: by itself, and after the one before."""
    frames, folder = from_the_start(path), Path(path).parent
    assert np.array_equal(images(path), frames)
    assert np.array_equal(images(path, frame_step=3), frames[::3])
    for step in 1, 7:
        count = len(frames) - 2 * step
        samples = decoded(open_videos(folder, clip_length=3, frame_step=step, clips_per_video=count))
        assert (samples.bad, samples.fields["frame"].tolist()) == ({}, [*range(count)])
        assert np.array_equal(samples.pixels, frames[np.arange(count)[:, None] + np.arange(3) * step])


def is_refused(path):
    """By the index, or else when its frames are decoded."""
    try:
        index_of(path)
    except BadSampleError:
        return True
    return bool(decoded(open_videos(Path(path).parent)).bad)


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
    times = times_of(path)
    np.testing.assert_allclose(times, np.arange(len(times)) / len(times), atol=1e-3)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in COMMON else pytest.mark.heavy) for n in GROUPS])
def test_a_clip_is_what_decoding_from_the_start_gives(tmp_path, name):
    assert_clips_are_exact(path := record(tmp_path / name, GROUPS[name], LONG))
    assert len(index_of(path).entries) > 3 or name in ("refresh.mp4", "palette.avi")


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["intel/bottle-detection.mp4", "mdn/flower.mp4"])
def test_real_videos_give_exact_clips_from_a_small_index(tmp_path, name):
    path = copied(shared_data("video") / name, tmp_path / "a.mp4", "-t", 10)
    samples = decoded(open_videos(tmp_path, clip_length=4, frame_step=5, clips_per_video=7))
    assert np.array_equal(samples.pixels, from_the_start(path)[samples.fields["frame"][:, None] + np.arange(4) * 5])
    assert len(index_of(path).pack()) < path.stat().st_size / 100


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
    assert images(path, short_side=32).shape[1:3] == ((48, 32) if b else (32, 48))


def test_a_varying_rate_repeats_no_frame_and_keeps_the_times(tmp_path):
    path = record(tmp_path / "a.mkv", "-vf setpts=N*N -fps_mode passthrough")
    expected = [*map(float, probe(path, "frame=pts_time"))]
    assert times_of(path) == pytest.approx(expected)


def test_a_video_trimmed_without_encoding_has_only_the_frames_that_are_shown(tmp_path):
    path = copied(record(tmp_path / "a.mp4"), tmp_path / "cut/b.mp4", "-ss", 0.45)
    assert len(images(path)) == count_frames(path) == 5


@pytest.mark.parametrize("name", ["pyramids.mp4", "open.mp4", pytest.param("hevc.mp4", marks=pytest.mark.heavy)])
def test_clips_follow_an_edit_list(tmp_path, name):
    assert_clips_are_exact(copied(record(tmp_path / name, GROUPS[name], LONG), tmp_path / "cut/a.mp4", "-ss", 0.55))


def test_videos_are_shrunk_and_never_enlarged(tmp_path):
    path = record(tmp_path / "a.mp4")
    assert [images(path, short_side=side).shape for side in (21, 500)] == [(10, 21, 31, 3), (10, 64, 96, 3)]


@pytest.mark.parametrize(("step", "length", "stride"), [(1, 4, 4), (2, 3, 1), (2, 2, 5), (3, 1, 2), (1, 10, 1)])
def test_clips_are_runs_of_the_frames(tmp_path, step, length, stride):
    frames = images(record(tmp_path / "a.mp4"))
    clips = decoded(open_videos(tmp_path, frame_step=step, clip_length=length, clip_stride=stride))
    starts = clips.fields["frame"].tolist()
    assert starts == [*range(0, 10 - (length - 1) * step, stride)]
    assert np.array_equal(clips.pixels, [frames[start::step][:length] for start in starts])


def test_a_video_shorter_than_a_clip_is_not_passed_over_silently(tmp_path):
    record(tmp_path / "a.mp4")
    with pytest.raises(fs.PipelineError, match=r"no video is long enough.*11 frames"):
        open_videos(tmp_path, frame_step=2, clip_length=6)
    record(tmp_path / "b.mp4", "", PATTERN + "2")
    bad = decoded(open_videos(tmp_path, frame_step=2, clip_length=6)).bad
    assert ([*bad], "fewer than the 11 frames" in bad[0].cause) == ([0], True)


def test_a_short_video_ends_in_its_last_frame_where_each_video_is_a_sample(tmp_path):
    frames = images(record(tmp_path / "a.mp4"))
    reader = open_videos(tmp_path, frame_step=4, clip_length=5, clips="random")
    assert np.array_equal(decoded(reader).pixels, [frames[[0, 4, 8, 9, 9]]])
    assert any("last frame is repeated" in note for note in reader.notes)


def test_random_clips_begin_anywhere_and_anew_in_each_epoch(tmp_path):
    frames = images(record(tmp_path / "a.mp4"))
    reader = open_videos(tmp_path, frame_step=2, clip_length=3, clips="random", clips_per_video=60)
    first, again, second = (decoded(reader, epoch=epoch) for epoch in (0, 0, 1))
    assert first.fields["frame"].tolist() == again.fields["frame"].tolist() != second.fields["frame"].tolist()
    assert set(first.fields["frame"].tolist()) == set(range(6))
    assert np.array_equal(first.pixels, frames[first.fields["frame"][:, None] + [0, 2, 4]])


@pytest.mark.parametrize(("count", "starts"), [(1, [3]), (2, [0, 6]), (4, [0, 2, 4, 6])])
def test_clips_for_evaluation_are_evenly_spaced(tmp_path, count, starts):
    record(tmp_path / "a.mp4")
    assert decoded(open_videos(tmp_path, clip_length=4, clips_per_video=count)).fields["frame"].tolist() == starts


def test_fps_takes_the_frame_that_is_on_show(tmp_path):
    """The frames begin at 0, 0.1, 0.4, 0.9, 1.6, 2.5, 3.6, 4.9, 6.4 and 8.1 seconds."""
    frames = images(path := record(tmp_path / "a.mkv", "-vf setpts=N*N -fps_mode passthrough"))
    assert np.array_equal(images(path, fps=1), frames[[0, 3, 4, 5, 6, 7, 7, 8, 8]])
    assert np.array_equal(images(path, fps=2, frame_step=2, clip_length=4), frames[[[0, 3, 4, 5], [6, 7, 7, 8]]])
    assert np.array_equal(images(path, fps=1, clip_length=4, clips_per_video=2), frames[[[0, 3, 4, 5], [7, 7, 8, 8]]])


def test_fps_at_a_videos_own_rate_takes_each_frame_though_its_times_are_rounded(tmp_path):
    path = record(tmp_path / "a.mkv", "", "testsrc2=size=96x64:rate=30:duration=1")
    assert np.array_equal(images(path, fps=30), images(path))


def test_cover_art_is_no_video(tmp_path):
    cover = f"-i {save(tmp_path / 'cover.png')} -map 1 -map 0 -c:v:0 copy -disposition:v:0 attached_pic"
    assert images(record(tmp_path / "a.mp4", cover)).shape == (10, 64, 96, 3)
    with pytest.raises(BadSampleError, match="no video stream"):
        index_of(record(tmp_path / "b.mp4", cover, "sine=duration=0.2"))


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "fragments.mp4", "deep.mkv", "a.webm", "a.avi", "a.ogv"])
def test_a_video_that_is_cut_short_is_bad(tmp_path, name):
    data = Path(record(tmp_path / name, FORMATS[name])).read_bytes()
    for share in (0, 0.1, 0.5, 0.77, 0.9):
        (tmp_path / name).write_bytes(data[: int(len(data) * share)])
        with pytest.raises(BadSampleError):
            index_of(tmp_path / name)


@pytest.mark.parametrize("name", ["fast.mp4", "a.avi", "a.ts"])
def test_a_video_with_a_hole_is_bad(tmp_path, name):
    data = bytearray(Path(record(tmp_path / name, FORMATS[name], PATTERN + "2")).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2000] = bytes(2000)
    (tmp_path / name).write_bytes(data)
    assert is_refused(tmp_path / name)


def test_damage_costs_the_same_frames_however_they_are_asked_for(tmp_path):
    frames = images(path := Path(record(tmp_path / "a.mp4", PYRAMIDS, LONG)))
    index, data = index_of(path), bytearray(path.read_bytes())
    packet = index.packets[18]  # The frames from 13 on refer to this one.
    lost, end = index.sizes[packet] // 2, index.offsets[packet] + index.sizes[packet]
    data[end - lost : end] = bytes(lost)
    path.write_bytes(data)
    together = decoded(reader := open_videos(tmp_path))
    assert sorted(together.bad) == [*range(13, 24)]
    assert [number for number in range(len(frames))[::-1] if decoded(reader, [number]).bad] == [*range(23, 12, -1)]
    assert np.array_equal(together.pixels[together.good()], frames[together.good()])


def test_bytes_after_the_end_and_a_recording_without_a_length_are_fine(tmp_path):
    path = Path(record(tmp_path / "a.mp4"))
    (live := tmp_path / "live/a.mkv").parent.mkdir()
    live.write_bytes(ffmpeg("-i", path, "-c", "copy", "-f", "matroska", "-"))
    path.write_bytes(path.read_bytes() + b"something that a phone appends")
    assert len(index_of(path).times) == len(images(live)) == 10


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv"])
def test_a_video_of_open_groups_that_was_cut_without_encoding_is_served(tmp_path, name):
    cut = copied(whole := record(tmp_path / "a.mp4", OPEN_GOP, PATTERN + "4"), tmp_path / "cut" / name, "-ss", 2)
    assert count_frames(cut) == 20
    assert np.array_equal(images(cut), from_the_start(whole)[20:])


@pytest.mark.parametrize("options", ["-c:v libx264 -g 10", OPEN_GOP, "-g 10"])
def test_a_recording_that_begins_between_key_frames_is_served_from_the_next(tmp_path, options):
    data = Path(whole := record(tmp_path / "a.ts", options, PATTERN + "4")).read_bytes()
    frames = images(whole)
    Path(whole).write_bytes(data[len(data) // 188 // 8 * 188 :])
    assert np.array_equal(images(whole), frames[10:])
    assert_clips_are_exact(whole)


@pytest.mark.parametrize(("name", "options"), [("a.ts", "-c:v libx264"), ("a.m2ts", ""), ("a.mpg", "")])
def test_videos_that_were_joined_are_served_with_times_that_go_on(tmp_path, name, options):
    once = images(path := Path(record(tmp_path / name, options, PATTERN.replace("10", "25") + "1")))
    path.write_bytes(path.read_bytes() * 2)
    assert np.array_equal(images(path), np.concatenate([once, once]))
    assert_clips_are_exact(path)
    np.testing.assert_allclose(times_of(path), np.arange(2 * len(once)) / 25, atol=1e-3)


def test_a_transport_stream_that_has_lost_packets_is_bad(tmp_path):
    data = Path(path := record(tmp_path / "a.ts", "-c:v libx264")).read_bytes()
    middle = len(data) // 188 // 2 * 188
    Path(path).write_bytes(data[:middle] + data[middle + 3 * 188 :])
    assert is_refused(path)


@pytest.mark.parametrize(
    ("name", "site"), [("a.mp4", "left"), ("a.mp4", "center"), ("a.mp4", "bottom"), ("a.mkv", "topleft")]
)
def test_chroma_lies_where_the_stream_or_its_container_says(tmp_path, name, site):
    """The planes hold ramps that were sampled at those places, so only the right site gives the ramps back."""
    down, across = {"left": (0.5, 0), "center": (0.5, 0.5), "topleft": (0, 0), "bottom": (1, 0.5)}[site]
    places, planes = np.arange(0, 16, 2), np.full((6, 8, 8), 128, np.uint8)
    planes[4], planes[5] = 68 + 8 * (places[:, None] + down), 68 + 8 * (places + across)
    (raw := tmp_path / "planes.yuv").write_bytes(planes.tobytes())
    options = f"-c:v {'ffv1' if name == 'a.mkv' else 'libx264 -qp 0'} -chroma_sample_location {site}"
    ffmpeg("-s", "16x16", "-pix_fmt", "yuv420p", "-i", raw, *options.split(), tmp_path / name)
    (image,) = images(tmp_path / name).astype(float)
    expected = 8 * np.arange(2, 14) - 60
    light = 255 / 219 * 112
    assert np.abs(image[8, 2:14, 0] - (light + 1.596 * expected)).max() <= 1
    assert np.abs(image[2:14, 8, 2] - (light + 2.017 * expected)).max() <= 1


@pytest.mark.heavy
def test_the_reference_kernel_gives_nearly_the_same_clips(tmp_path):
    record(tmp_path / "a.mp4")
    reader = open_videos(tmp_path, clip_length=2, short_side=40)
    assert np.abs(decoded(reader).pixels.astype(int) - decoded(reader, kernel="reference").pixels).mean() < 1
