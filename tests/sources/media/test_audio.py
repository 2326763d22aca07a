import io
from pathlib import Path

import numpy as np
import pytest

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media import waveforms
from feedline_server.sources.media.sounds import Sound, decode, header_of
from feedline_server.sources.media.waveforms import Form
from tests.folders import save
from tests.sources.media.recordings import ffmpeg, record, record_together, write_wav

TONE = "sine=frequency=440:sample_rate=48000:duration=2"
FORMATS = {
    "a.wav": "",
    "float.wav": "-c:a pcm_f32le",
    "double.wav": "-c:a pcm_f64le",
    "byte.wav": "-c:a pcm_u8",
    "a.aiff": "",
    "a.flac": "",
    "a.mp3": "",
    "a.ogg": "",
    "a.opus": "",
    "a.m4a": "-movflags faststart",
}
MP3_OPTIONS = ["", "-write_xing 0", "-id3v2_version 0 -ac 2 -q:a 4", "-ar 8000", "-ar 22050"]


@pytest.fixture(scope="module", autouse=True)
def _tones(tmp_path_factory):
    mp3s = {f"{number}.mp3": options for number, options in enumerate(MP3_OPTIONS) if options}
    record_together(tmp_path_factory.mktemp("tones"), FORMATS | mp3s, TONE)


def sound_at(path, rate=8000, channels=None, resample=True):
    return Sound(Path(path).read_bytes(), Path(path).name, Form(rate, resample, channels))


def waveform(*arguments, **options):
    values, _ = decode(sound_at(*arguments, **options))
    assert values.dtype == np.float32
    return values


def rate_of(path):
    return header_of(sound_at(path)).rate


@pytest.mark.parametrize("width", [2, 3, 4])
def test_whole_numbers_are_scaled_exactly(tmp_path, width):
    full = 1 << (8 * width - 1)
    values = np.random.default_rng(0).integers(-full, full, 10_000)
    path = write_wav(tmp_path / "a.wav", values, width=width)
    assert np.array_equal(waveform(path), (values / full).astype(np.float32))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_tone_at_any_rate(tmp_path, name):
    path = record(tmp_path / name, FORMATS[name], TONE)
    assert header_of(sound_at(path))[:2] == pytest.approx((48000, 2), abs=0.05)
    for rate in (48000, 16000):
        values = waveform(path, rate)
        assert len(values) == 2 * rate
        assert np.abs(values - np.sin(np.arange(len(values)) * 2 * np.pi * 440 / rate) / 8)[: 2 * rate].mean() < 0.01


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_short_is_bad(tmp_path, name):
    data = Path(record(tmp_path / name, FORMATS[name], TONE)).read_bytes()
    for share in (0, 0.1, 0.5, 0.77, 0.95):
        (tmp_path / name).write_bytes(data[: int(len(data) * share)])
        with pytest.raises(BadSampleError):
            waveform(tmp_path / name)


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "au"])
def test_a_file_written_to_a_pipe_has_no_length_and_is_fine(tmp_path, format):
    (path := tmp_path / f"a.{format}").write_bytes(ffmpeg("-f", "lavfi", "-i", TONE, "-f", format, "-"))
    assert len(waveform(path)) >= 16000


def test_cover_art_and_tags_are_passed_over(tmp_path):
    options = f"-i {save(tmp_path / 'cover.png')} -map 0 -map 1 -c:v copy -metadata title=a -write_id3v1 1"
    assert len(waveform(record(tmp_path / "a.mp3", options, TONE))) == 16000


def test_a_file_without_sound_is_bad(tmp_path):
    with pytest.raises(BadSampleError, match="no audio stream"):
        waveform(record(tmp_path / "a.mp4"))
    with pytest.raises(BadSampleError, match="empty"):
        waveform(record(tmp_path / "a.wav", "-t 0", TONE))


def test_channels_are_averaged_kept_repeated_or_mixed(tmp_path):
    mono, stereo, six, nine = (
        write_wav(tmp_path / f"{len(row)}.wav", [row] * 5)
        for row in ([8192], [8192, 16384], [32767] * 6, [*range(0, 9000, 1024)])
    )
    assert waveform(stereo).tolist() == [0.375] * 5
    assert waveform(stereo, channels=1).tolist() == [[0.375]] * 5
    assert waveform(stereo, channels=2).tolist() == [[0.25, 0.5]] * 5
    assert waveform(mono, channels=2).tolist() == [[0.25, 0.25]] * 5
    assert waveform(nine, channels=9).tolist() == [[number / 32 for number in range(9)]] * 5
    np.testing.assert_allclose(waveform(six, channels=2), np.ones((5, 2)), atol=1e-3)
    with pytest.raises(BadSampleError, match="6 channels cannot be mixed to 4"):
        waveform(six, channels=4)


def test_another_rate_is_never_served_unasked(tmp_path):
    with pytest.raises(BadSampleError, match=r"8,000 Hz.*`sample_rate`"):
        waveform(write_wav(tmp_path / "a.wav", [0]), 16000, resample=False)


def test_a_very_long_file_needs_a_duration(tmp_path, monkeypatch):
    monkeypatch.setattr(waveforms, "MAX_VALUES", 100)
    with pytest.raises(BadSampleError, match="`duration`"):
        waveform(write_wav(tmp_path / "a.wav", [0] * 101))


def test_tags_that_are_not_utf_8_are_harmless(tmp_path):
    path = Path(record(tmp_path / "a.wav", "-metadata title=cafe", TONE))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(waveform(path)) == 16000


@pytest.mark.parametrize("options", ["", "-ac 2", "-ac 6", "-c:a libmp3lame -f mp4", "-f mov", "-movflags faststart"])
def test_an_mp4_sound_ends_where_the_file_says(tmp_path, options):
    path = record(tmp_path / "a.m4a", options, "sine=sample_rate=16000:duration=2")
    assert [len(waveform(path, rate)) for rate in (16000, 8000)] == [32000, 16000]


def test_apples_note_of_the_length_counts(tmp_path):
    def box(name, content):
        return (8 + len(content)).to_bytes(4) + name + content

    data = bytearray(Path(record(tmp_path / "a.m4a", "-use_editlist 0", "sine=r=16000:d=2.048")).read_bytes())
    lengths = b" 00000000 %08X %08X %016X" % (1024, 1768, 31000)
    parts = {b"mean": b"com.apple.iTunes", b"name": b"iTunSMPB", b"data": bytes(4) + lengths}
    note = box(b"----", b"".join(box(name, (name == b"data").to_bytes(4) + part) for name, part in parts.items()))
    for name in (b"moov", b"udta", b"meta", b"ilst"):  # Each reaches to the file's end.
        at = data.rindex(name) - 4
        data[at : at + 4] = (len(data) + len(note) - at).to_bytes(4)
    (tmp_path / "a.m4a").write_bytes(data + note)
    assert len(waveform(tmp_path / "a.m4a", 16000)) == 31000


def test_an_adpcm_sound_ends_where_the_file_says(tmp_path):
    data = bytearray(Path(record(tmp_path / "a.wav", "-c:a adpcm_ms", TONE)).read_bytes())
    at = data.index(b"fact") + 8
    data[at : at + 4] = (96000).to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(data)
    assert len(waveform(tmp_path / "a.wav", 48000)) == 96000


ID3V1 = b"TAG" + b"tone".ljust(125, b"\0")
TAILS = {
    "nothing": b"",
    "id3v1": ID3V1,
    "lyrics": b"LYRICSBEGININD0000200000021LYRICS200" + ID3V1,
    "zeros": bytes(700),
    "ape": b"APETAGEX" + np.random.default_rng(0).bytes(50_000),
    "id3v2": b"ID3\4\0\0\0\0\0\x20" + bytes(32),
}


@pytest.mark.parametrize("options", MP3_OPTIONS)
def test_what_follows_an_mp3_is_passed_over_and_joined_ones_are_each_whole(tmp_path, options):
    data = Path(path := record(tmp_path / "a.mp3", options, TONE)).read_bytes()
    expected = np.frombuffer(ffmpeg("-i", path, "-af", "pan=mono|c0=c0", "-f", "f32le", "-"), np.float32)
    rate = rate_of(path)
    for name, tail in TAILS.items():
        for times in (1, 2):
            Path(path).write_bytes((data + tail) * times)
            np.testing.assert_allclose(waveform(path, rate), np.tile(expected, times), atol=1e-4, err_msg=name)


def test_joined_mp3_files_may_differ_in_their_form(tmp_path):
    forms = ["-ar 16000", "-ac 2 -write_xing 0 -id3v2_version 0", "-ar 44100 -id3v2_version 0"]
    paths = [Path(record(tmp_path / f"{number}.mp3", options, TONE)) for number, options in enumerate(forms)]
    (tmp_path / "all.mp3").write_bytes(b"".join(path.read_bytes() for path in paths))
    assert np.array_equal(waveform(tmp_path / "all.mp3"), np.concatenate([*map(waveform, paths)]))


@pytest.mark.parametrize("options", ["", "-write_xing 0"])
def test_an_mp3_with_a_hole_is_bad(tmp_path, options):
    data = Path(path := record(tmp_path / "a.mp3", options, TONE)).read_bytes()
    for damaged in (data[:5000] + bytes(2000) + data[7000:], data[:5000] + data[7000:]):
        Path(path).write_bytes(damaged)
        with pytest.raises(BadSampleError):
            waveform(path)


def test_an_mp3_is_bad_if_zeros_or_another_file_stand_for_its_end(tmp_path):
    data = Path(path := record(tmp_path / "a.mp3", "", TONE)).read_bytes()
    for damaged in (data[:5000].ljust(len(data), b"\0"), data[:5000] + data, data + data[:5000]):
        Path(path).write_bytes(damaged)
        with pytest.raises(BadSampleError, match="cut short"):
            waveform(path)


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.m4a", "a.ogg", "a.aac"])
def test_a_sound_that_was_cut_without_encoding_is_served(tmp_path, name):
    ffmpeg("-i", record(tmp_path / name, "", TONE), "-t", 1, "-c", "copy", cut := tmp_path / f"cut-{name}")
    assert abs(len(waveform(cut)) - 8000) < 800


def test_a_flac_file_that_ends_within_any_frame_is_bad(tmp_path):
    data = Path(path := record(tmp_path / "a.flac", "", TONE)).read_bytes()
    for size in np.linspace(len(data) // 2, len(data) - 1, 23).astype(int):
        Path(path).write_bytes(data[:size])
        with pytest.raises(BadSampleError):
            waveform(path)


def test_a_flac_file_with_a_damaged_frame_is_bad(tmp_path):
    data = bytearray(Path(path := record(tmp_path / "a.flac", "", TONE)).read_bytes())
    data[len(data) * 2 // 3] ^= 0x55
    Path(path).write_bytes(data)
    with pytest.raises(BadSampleError, match="damaged"):
        waveform(path)


@pytest.mark.parametrize("channels", [None, 1, 2])
@pytest.mark.parametrize("own_channels", [1, 2])
def test_plain_wav_files_have_the_values_that_ffmpeg_gives(tmp_path, own_channels, channels):
    values = np.random.default_rng(0).integers(-(2**15), 2**15, (5001, own_channels))
    content, name, form, _ = sound_at(write_wav(tmp_path / "a.wav", values), channels=channels)
    theirs = waveforms.joined(waveforms.blocks_of(waveforms.all_frames(io.BytesIO(content), name), form))
    np.testing.assert_array_equal(waveforms.plain_values(content, form), theirs, strict=True)
    assert all(waveforms.plain_values(content[:end], form) is None for end in [*range(50), -1])
