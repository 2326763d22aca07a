from pathlib import Path

import numpy as np
import pytest

from feedline_server.errors import BadSampleError
from feedline_server.sources.media import audio
from feedline_server.sources.media.audio import rate_of, waveforms_of
from tests.folders import save
from tests.sources.media.recordings import ffmpeg, record, write_wav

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


def waveform(path, rate=8000, channels=None):
    (sample,) = waveforms_of(str(path), rate, True, channels, None)
    assert sample["audio"].dtype == np.float32
    return sample["audio"]


@pytest.mark.parametrize("width", [2, 3, 4])
def test_whole_numbers_are_scaled_exactly(tmp_path, width):
    full = 1 << (8 * width - 1)
    values = np.random.default_rng(0).integers(-full, full, 10_000)
    path = write_wav(tmp_path / "a.wav", values, width=width)
    assert np.array_equal(waveform(path), (values / full).astype(np.float32))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_tone_at_any_rate(tmp_path, name):
    path = record(tmp_path / name, FORMATS[name], TONE)
    assert rate_of(path) == 48000
    for rate in (48000, 16000):
        values = waveform(path, rate)
        assert 2 * rate <= len(values) <= 2 * rate + (rate // 40 if name == "a.m4a" else 0)  # AAC pads its end.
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


@pytest.mark.parametrize("length", [7, 5000, 6000, 20_000])
def test_pieces_add_up_to_the_whole(tmp_path, length):
    path = write_wav(tmp_path / "a.wav", np.arange(10_000))
    pieces = [*waveforms_of(path, 8000, False, None, length)]
    assert np.array_equal(np.concatenate([piece["audio"] for piece in pieces]), waveform(path))
    assert [piece["time"] for piece in pieces] == [start / 8000 for start in range(0, 10_000, length)]


def test_another_rate_is_never_served_unasked(tmp_path):
    with pytest.raises(BadSampleError, match=r"8,000 Hz.*`sample_rate`"):
        [*waveforms_of(write_wav(tmp_path / "a.wav", [0]), 16000, False, None, None)]


def test_a_very_long_file_needs_a_duration(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_VALUES", 100)
    with pytest.raises(BadSampleError, match="`duration`"):
        waveform(write_wav(tmp_path / "a.wav", [0] * 101))


def test_tags_that_are_not_utf_8_are_harmless(tmp_path):
    path = Path(record(tmp_path / "a.wav", "-metadata title=cafe", TONE))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(waveform(path)) == 16000
