"""Pieces and crops of long sounds, against what the ffmpeg program or a decoding from the start gives."""

import io
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media import sound_seeking, sounds, waveforms
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.sound_seeking import index_of, marks_in, part_of
from feedline_server.sources.media.sounds import Piece, Sound, Window, decode
from feedline_server.sources.media.waveforms import Form
from feedline_server.storage import FileState
from tests.sources.media.recordings import ffmpeg, record, record_together, write_wav

# The pitch rises, so a part from another place differs even if it is only one value off.
SWEEP = "aevalsrc=0.5*sin(2*PI*(300+90*t)*t):sample_rate=24000:duration=7.3"
LOSSLESS = {"a.wav": "", "a.aiff": "-ac 2", "a.flac": "", "alac.m4a": "-c:a alac", "a.mka": "-c:a flac"}
LOSSLESS["unsigned.flac"] = "-fflags bitexact"  # This one does not say that FFmpeg wrote it.
LOSSY = {"a.mp3": "", "vbr.mp3": "-q:a 4 -write_xing 0", "a.ogg": "", "a.opus": "", "a.m4a": "", "a.webm": ""}
FORMATS = LOSSLESS | LOSSY
MARKS = {name: () if name in ("a.wav", "a.flac", "a.mp3") else pytest.mark.heavy for name in FORMATS}
CASES = [pytest.param(name, rate, marks=MARKS[name]) for name, rate in zip(FORMATS, cycle([16000, 24000]))]


@pytest.fixture(scope="module", autouse=True)
def _sweeps(tmp_path_factory):
    record_together(tmp_path_factory.mktemp("sweeps"), FORMATS, SWEEP)


@pytest.fixture
def from_the_start(monkeypatch):
    """Counts how often seeking has given up."""
    calls = []
    monkeypatch.setattr(sound_seeking, "all_frames", lambda *given: calls.append(1) or waveforms.all_frames(*given))
    return calls


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(sounds, "_SHORT_BYTES", 0)


def listed(path, rate=24000):
    file = MediaFile(str(path), FileState(Path(path).stat().st_size, 0), Path(path).name)
    return Sound(file, file.key, Form(rate, True, None))


def pieces_of(sound, length):
    index = index_of(sound.content, sound.form)
    starts = range(0, total := int(index["length"]), length)
    return [sound._replace(piece=Piece(start, min(length, total - start), index["marks"])) for start in starts]


@pytest.mark.parametrize(("name", "rate"), [*CASES, ("a.wav", 44100)])
def test_pieces_add_up_to_the_whole_and_are_found_by_seeking(tmp_path, from_the_start, name, rate):
    sound = listed(record(tmp_path / name, FORMATS[name], SWEEP), rate)
    whole, pieces = decode(sound)[0], pieces_of(sound, rate * 3 // 2 + 1)
    found = [decode(piece)[0] for piece in pieces[:2]]
    from_the_start.clear()
    found += [decode(piece)[0] for piece in pieces[2:]]
    assert not from_the_start
    np.testing.assert_allclose(np.concatenate(found), whole, rtol=0, atol=0 if name in LOSSLESS else 0.01)


@pytest.mark.parametrize("name", ["a.wav", "unsigned.flac"])
def test_a_lossless_sound_is_indexed_without_being_decoded(tmp_path, from_the_start, name):
    sound = listed(record(tmp_path / name, FORMATS[name], SWEEP), 11025)
    assert index_of(sound.content, sound.form) == {"length": len(decode(sound)[0]), "marks": b""}
    assert not from_the_start


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS[name]) for name in FORMATS])
@pytest.mark.usefixtures("all_are_long")
def test_a_crop_is_where_it_says_and_reaches_both_ends(tmp_path, from_the_start, name):
    sound = listed(record(tmp_path / name, FORMATS[name], SWEEP), 16000)
    whole = decode(sound)[0]
    slack = 32 if name.endswith(("mka", "webm")) else 0  # Matroska's times are in milliseconds.
    for draw in (0.3, 0.77, 1 - 1e-9, 0):
        assert not from_the_start
        values, start = decode(sound, Window(4000, draw))
        assert abs(start - draw * (len(whole) - 4000)) <= slack + 1
        places = range(max(start - slack, 0), min(start + slack, len(whole) - 4000) + 1)
        error = min(np.abs(values - whole[place : place + 4000]).max() for place in places)
        assert error <= (0.2 if slack else 0 if name in LOSSLESS else 0.01)


@pytest.mark.usefixtures("all_are_long")
def test_a_crop_needs_no_true_length_in_the_header(tmp_path):
    ffmpeg("-i", record(tmp_path / "a.flac", "", SWEEP), "-t", 3, "-c", "copy", cut := tmp_path / "cut.flac")
    (piped := tmp_path / "piped.flac").write_bytes(ffmpeg("-i", cut, "-f", "flac", "-"))
    for sound in map(listed, (cut, piped)):
        whole = decode(sound)[0]
        assert np.array_equal(decode(sound, Window(4000, 1 - 1e-9))[0], whole[-4000:])
        assert np.array_equal(decode(sound, Window(10**6, 0.5))[0], whole)


@pytest.mark.usefixtures("all_are_long")
def test_a_crop_of_a_compressed_wav_file_does_not_go_by_the_bytes_per_second_in_its_header(tmp_path):
    sound = listed(record(tmp_path / "a.wav", "-c:a adpcm_ms", SWEEP))
    assert np.array_equal(decode(sound, Window(4000, 1 - 1e-9))[0], decode(sound)[0][-4000:])


def test_a_sound_that_is_too_long_for_one_sample_can_be_cropped(tmp_path, monkeypatch):
    monkeypatch.setattr(waveforms, "MAX_VALUES", 10_000)
    sound = listed(write_wav(tmp_path / "a.wav", values := np.arange(400_000) % 30_000), 8000)
    with pytest.raises(BadSampleError, match="random_audio_crop"):
        decode(sound)
    crop, start = decode(sound, Window(100, 0.5))
    assert (start, (crop * 32768).tolist()) == (199_950, values[199_950:200_050].tolist())


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_a_piece_costs_only_a_part_of_the_files_bytes(tmp_path, name):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += len(data := super().read(size))
            return data

    sound = listed(path := record(tmp_path / name, "-b:a 160k", "anoisesrc=sample_rate=16000:duration=60"), 16000)
    file, marks = Counting(Path(path).read_bytes()), marks_in(index_of(sound.content, sound.form)["marks"])
    assert len(part_of(file, name, sound.form, 55 * 16000, 16000, marks)) == 16000
    assert file.count < len(file.getvalue()) / 3


@pytest.mark.parametrize("tail", [b"", b"APETAGEX" + bytes(range(256)) * 20])
@pytest.mark.parametrize("times", [1, 2])
def test_the_pieces_of_joined_and_tagged_mp3_files_add_up(tmp_path, times, tail):
    (path := tmp_path / "all.mp3").write_bytes(
        (Path(record(tmp_path / "a.mp3", "", SWEEP)).read_bytes() + tail) * times
    )
    found = np.concatenate([decode(piece)[0] for piece in pieces_of(listed(path), 80_000)])
    np.testing.assert_allclose(found, decode(listed(path))[0], rtol=0, atol=1e-4)


def test_damage_in_a_flac_file_costs_only_the_piece_that_has_it(tmp_path):
    path = Path(record(tmp_path / "a.flac", FORMATS["unsigned.flac"], SWEEP))
    whole, data = decode(listed(path))[0], bytearray(path.read_bytes())
    data[len(data) // 3] ^= 0x55
    path.write_bytes(data)
    pieces = pieces_of(listed(path), 40_000)
    with pytest.raises(BadSampleError):
        decode(pieces[1])
    assert np.array_equal(np.concatenate([decode(piece)[0] for piece in pieces[2:]]), whole[80_000:])


def test_the_pieces_of_flac_files_that_ffmpeg_has_joined_add_up(tmp_path):
    (tmp_path / "list").write_text(f"file {record(tmp_path / 'a.flac', '', SWEEP)}\n" * 2)
    ffmpeg("-f", "concat", "-safe", 0, "-i", tmp_path / "list", "-c", "copy", path := tmp_path / "both.flac")
    found = np.concatenate([decode(piece)[0] for piece in pieces_of(listed(path), 100_000)])
    assert np.array_equal(found, np.tile(decode(listed(tmp_path / "a.flac"))[0], 2))


def in_memory(path, rate=24000):
    return Sound(Path(path).read_bytes(), "a.flac", Form(rate, True, None))


@pytest.mark.parametrize(
    ("options", "rate"), [("", 24000), ("", 16000), ("-ac 2 -sample_fmt s32 -frame_size 999", 44100)]
)
def test_a_short_flac_file_gives_the_same_values_without_ffmpegs_parser(tmp_path, monkeypatch, options, rate):
    whole = decode(listed(path := record(tmp_path / "a.flac", options, SWEEP), rate))[0]
    monkeypatch.setattr(sounds, "all_frames", None)
    sound = in_memory(path, rate)
    assert np.array_equal(decode(sound)[0], whole)
    for window in Window(9000, 0), Window(9000, 0.37), Window(9000, 1 - 1e-9), Window(10**6, 0.5):
        np.testing.assert_equal(decode(sound, window), window.cut(whole))
    assert np.array_equal(decode(sound._replace(piece=Piece(5000, 777, b"")))[0], whole[5000:5777])


def test_crops_of_short_flac_files_that_were_cut_joined_or_damaged(tmp_path):
    path, window = Path(record(tmp_path / "a.flac", "", SWEEP)), Window(9000, 0.9)
    (tmp_path / "list").write_text(f"file {path}\n" * 2)
    ffmpeg("-f", "concat", "-safe", 0, "-i", tmp_path / "list", "-c", "copy", both := tmp_path / "both.flac")
    ffmpeg("-ss", 1, "-i", path, "-t", 3, "-c", "copy", cut := tmp_path / "cut.flac")
    for each in both, cut:
        np.testing.assert_equal(decode(in_memory(each), window), window.cut(decode(listed(each))[0]))
    data = Path(record(path, FORMATS["unsigned.flac"], SWEEP)).read_bytes()
    for damaged, draw in (data[:-50], 0), (data[:-1000] + bytes(9) + data[-991:], 1 - 1e-9):
        with pytest.raises(BadSampleError):
            decode(in_memory(path)._replace(content=damaged), Window(9000, draw))
